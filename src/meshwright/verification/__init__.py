"""This package shows that a parallel run is the one-device run, or finds where it first is not.

`verify` and `from_config` make a `Case`. `comparison` takes each of the `parallel_runs` through it,
and the `judge` compares every step with the `reference` on one device. The outcome is a `Report`.
"""
