"""Readers and samplers. Nothing here knows of sharding."""
