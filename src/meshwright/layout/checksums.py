"""What the ranks compare in the place of a tensor."""

import zlib

import torch
from torch import Tensor


def checksum(tensor: Tensor) -> int:
    raw = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
    return zlib.crc32(raw.numpy().data)
