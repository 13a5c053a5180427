"""What serves only CPUs."""
