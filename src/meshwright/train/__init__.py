"""A training run: its config, its processes, its loop and its metrics.

The command starts its workers before it would pay for an import of torch, so `start`, `settings`
and what they import do not load it.
"""
