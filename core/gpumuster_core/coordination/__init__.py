"""What the processes of a group agree on through its first node: names, and values that ranks swap."""
