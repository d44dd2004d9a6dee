"""What happens to groups and runs, with no I/O and no clock: an event goes in, and instructions come out.

docs/architecture.md has the diagram. Start reading at `all_groups.Lifecycle.handle`.
"""
