"""Looking into the user's model and Python: its modules, its call stack and its mutable state."""
