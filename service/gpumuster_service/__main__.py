"""`gm.local()`, `gpumuster serve` and `gpumuster join` start this module as a process."""

from gpumuster_service.supervisor.lifetime import main

main()
