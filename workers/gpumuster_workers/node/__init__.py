"""The node server's process. It imports no torch when it starts."""
