"""The Plan, and the solver that finds it."""
