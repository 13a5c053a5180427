"""What serves only one kind of device."""
