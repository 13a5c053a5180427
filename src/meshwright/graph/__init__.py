"""Capture: one forward and backward pass of a model, in global shapes, cut into blocks."""
