"""Loading tensors from files, and saving them."""
