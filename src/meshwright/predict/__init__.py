"""Predicts a run's memory and step time without running it, and searches for the best layout.

`timeline` plays the ranks' Programs against the clock (`durations`) while `memory` counts their
bytes. That is too slow for thousands of layouts, so `search` first ranks its `candidates` with the
formulas of `estimate`.
"""
