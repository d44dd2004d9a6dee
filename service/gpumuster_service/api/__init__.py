"""The REST routes: thin views of the cluster and its groups."""
