"""Users' values as bytes: JSON, pickles, the code that they need, and tensors as arrays."""
