"""What each rank does to train: it starts up, takes steps, evaluates, saves and logs."""
