"""A checksum of a tensor's bytes, which the ranks compare in place of the tensor itself."""

import zlib

import torch
from torch import Tensor


def checksum(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride
    return zlib.crc32(raw.numpy().data)
