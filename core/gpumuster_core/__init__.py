"""What clients, the service and the workers have in common: models, errors and both ends of each protocol."""

from gpumuster_core.old_pickles import stand_in_for_old_modules

stand_in_for_old_modules()
