"""What `gm.optim` does to tables: its state, its steps at their holders, and the mean gradient of all ranks."""
