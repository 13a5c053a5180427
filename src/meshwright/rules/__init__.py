"""How each operation can be split."""
