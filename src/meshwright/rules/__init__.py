"""Sharding rules: for each operation, how its results are split when its operands are."""
