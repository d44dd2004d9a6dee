"""Measures gpumuster beside its peers."""
