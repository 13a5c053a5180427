"""A run's weights and optimizer state: how they start, are bound to the model, and are saved."""
