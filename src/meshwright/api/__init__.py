"""`distribute`, `to_static` and `search`, and the two modes that carry out a run's calls."""
