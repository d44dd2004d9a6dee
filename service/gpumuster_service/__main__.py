"""`gm.local()`, `gpumuster serve` and `gpumuster join` start this module as a process."""

from gpumuster_service.supervisor import main

main()
