"""Running a Program, and what a rank keeps between steps: weights, gradients and the optimizer."""
