"""A training run: its config, its processes, its loop and its metrics.

The command starts its workers before it would pay for an import of torch, so only `loop`,
`evaluation`, `inputs` and `preview` import torch when they are loaded.
"""
