"""Shared objects: both ends of the call protocol."""
