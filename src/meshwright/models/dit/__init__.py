"""The diffusion transformers DiT and LargeDiT. `config` and `source` do not load torch."""
