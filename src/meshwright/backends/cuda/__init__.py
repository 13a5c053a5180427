"""What serves only NVIDIA GPUs."""
