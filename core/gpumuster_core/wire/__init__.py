"""The authenticated socket protocol between clients, node servers and ranks."""
