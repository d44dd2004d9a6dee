"""What runs on the nodes: ranks and node servers."""
