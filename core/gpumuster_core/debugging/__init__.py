"""The client's side of `breakpoint()` on a rank, and the requests between the two."""
