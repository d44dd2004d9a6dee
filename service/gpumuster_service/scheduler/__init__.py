"""Decides who gets which GPUs. Nothing here does I/O or reads a clock."""
