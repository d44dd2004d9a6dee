"""`python -m gpumuster` is the command line."""

from gpumuster._cli import main

main()
