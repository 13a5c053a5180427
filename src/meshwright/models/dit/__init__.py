"""DiT and LargeDiT, their loss and their sampling. `config` and `source` do not load torch."""
