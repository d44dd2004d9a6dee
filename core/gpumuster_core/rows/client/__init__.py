"""The client's side of the row protocol. `table.py` chooses between the compiled path and the Python one."""
