"""Sharded tensors: where their rows lie, and how they are read and written."""
