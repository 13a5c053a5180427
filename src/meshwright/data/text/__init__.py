"""Documents from files of text, JSON, CSV, Parquet or Arrow. This package does not load torch."""
