"""What clients, the service and the workers have in common: models, errors and both ends of each protocol."""
