"""What `doctor` and `diagnose` conclude from the facts that nodes and ranks report."""
