"""Tensors in files, under their own names and global shapes, so that any mesh can load them.

`index`, `writing` and `reading` are our distributed checkpoints. `pretrained`, `export` and
`adapters` read and write the safetensors folders of Hugging Face.
"""
