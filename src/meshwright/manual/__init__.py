"""Llama, Qwen2, DiT and LargeDiT, parallelised by hand with stock PyTorch alone."""
