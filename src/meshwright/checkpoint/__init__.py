"""Saving tensors under their own names and shapes, so that any mesh can load them."""
