"""The control plane: the REST API, the scheduler, and the only Ray driver."""
