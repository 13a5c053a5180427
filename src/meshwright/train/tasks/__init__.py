"""What can be trained. Each task is one module, and `base` says what it must provide."""
