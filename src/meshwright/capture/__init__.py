"""Graph capture: from a model's Python to a Graph of its forward and backward pass."""
