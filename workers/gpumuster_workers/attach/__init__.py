"""`gm.attach()`: ranks and node servers inside a job that another launcher has started."""
