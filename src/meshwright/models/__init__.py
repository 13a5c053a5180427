"""One-device models and their tokenizers. Nothing here knows of sharding."""
