"""A replay buffer in a table. The first node hands out its slots and draws by priority, and all nodes hold items."""
