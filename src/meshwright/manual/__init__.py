"""Llama, Qwen2, DiT and LargeDiT, parallelised by hand with stock PyTorch alone.

This package uses none of our parallelism, so it is an independent check of our numbers, and a peer
for our speed. Begin with `run`.
"""
