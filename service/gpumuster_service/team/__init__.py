"""What outlasts every group and every Ray cluster: users, drains and the history."""
