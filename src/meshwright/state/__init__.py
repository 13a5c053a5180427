"""What a rank keeps between steps: weights, buffers, gradients and the optimizer."""
