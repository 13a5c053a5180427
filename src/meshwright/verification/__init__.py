"""Showing that a parallel run is the one-device run, or where it first is not."""
