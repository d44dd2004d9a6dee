"""The parts of `gpumuster.nn` and `gpumuster.optim` that users do not see."""
