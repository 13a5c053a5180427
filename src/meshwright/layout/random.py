"""Random numbers that do not depend on the layout.

Each number is a hash of a key and of the element's global index. A shard computes its own part,
and recomputation repeats it. The hash works on 32-bit words held in int64, with multipliers below
2**31, so that no product overflows and every device gives the same bits.
"""

import hashlib
import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def draw_key(seed: int, step: int, name: str) -> int:
    """The key of one random operation in one step. `name` is "module path#call number"."""
    digest = hashlib.blake2b(f"{seed}/{step}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _mix(word: Tensor) -> Tensor:
    """A permutation of 32-bit words in which each input bit flips about half of the output."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


def bits(key: Tensor, *terms: Tensor) -> Tensor:
    """32 random bits for each element. The terms broadcast, and add up to its flat global index."""
    index = sum(terms, torch.zeros_like(key))
    low = _mix((index & _WORD) ^ (key & _WORD))
    return _mix((low + (key >> 32) + _mix(index >> 32)) & _WORD)


def uniform(key: Tensor, *terms: Tensor) -> Tensor:
    """Float32 in [0, 1)."""
    return (bits(key, *terms) >> 8).to(torch.float32) * 2.0**-24


def normal(key: Tensor, *terms: Tensor) -> Tensor:
    """Float32 from the standard normal distribution, by its inverse distribution function."""
    centred = (bits(key, *terms).to(torch.float64) + 0.5) * 2.0**-31 - 1
    return (torch.erfinv(centred) * math.sqrt(2)).to(torch.float32)
