"""Semi-automatic parallelism: the calls with which users mark their own model and training loop."""
