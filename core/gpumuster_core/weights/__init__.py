"""Versions of a model's weights. The first node numbers them, and each node keeps a copy for its own processes."""
