"""Timing our runs beside stock PyTorch's, in the same processes and in turns."""
