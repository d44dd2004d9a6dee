"""What the service has in Ray: nodes, slots, and what each group holds of them."""
