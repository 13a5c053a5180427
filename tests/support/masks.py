"""Attention masks of many kinds, and batches of packed documents."""

import torch

from support.zoo import VOCABULARY

LENGTH = 48
QUERY, KEY = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
DOCUMENTS = torch.tensor([[0] * 20 + [1] * 3 + [2] * 19 + [3, 4, 5, 6, 7, 8], [0] * 9 + [1] * 39])
ENDS = torch.tensor([LENGTH, 17]).view(2, 1, 1, 1)
LOWEST = torch.finfo(torch.float32).min


def same_document(documents):
    return documents[:, None, :, None] == documents[:, None, None, :]


# Each is made of (query, key, documents, ends), and leaves at most that share of the scores.
MASKS = {
    "documents": (lambda q, k, d, e: (k <= q) & same_document(d), 0.3),
    "documents both ways": (lambda q, k, d, e: same_document(d), 0.55),
    "window": (lambda q, k, d, e: (k <= q) & (q - k < 5), 0.25),
    "window both ways": (lambda q, k, d, e: (q - k).abs() < 4, 0.25),
    "right padding": (lambda q, k, d, e: (k <= q) & (k < e), 0.45),
    "left padding": (lambda q, k, d, e: (k <= q) & (k >= LENGTH - e), 0.3),
    "padding at both ends": (lambda q, k, d, e: (k <= q) & ((k < e) & (k > 4)), 0.45),
    "padding and a window": (lambda q, k, d, e: (k <= q) & (k < e) & (q - k < 9), 0.3),
    "padded keys": (lambda q, k, d, e: k < e, 0.7),
    "prefix": (lambda q, k, d, e: (k <= q) | (k < e // 4), 0.6),
    "holes": (lambda q, k, d, e: (k <= q) & (k % 3 != 1), 0.6),
    "first keys and a window": (lambda q, k, d, e: (k <= q) & ((k < 2) | (q - k < 5)), 0.6),
    "a window for each head": (
        lambda q, k, d, e: (k <= q) & (q - k < torch.arange(2, 6).view(4, 1, 1)),
        0.25,
    ),
    "dense": (lambda q, k, d, e: same_document(d).int().flip(0) > 0, 0.55),
    "nothing": (lambda q, k, d, e: k > q + e + LENGTH, 0),
    "minus infinity": (lambda q, k, d, e: torch.where((k <= q) & (k < e), 0, -torch.inf), 0.45),
    "slopes": (lambda q, k, d, e: torch.where(same_document(d), (k - q) / 9, LOWEST), 0.55),
    "rows of the lowest number": (
        lambda q, k, d, e: ((k > q) | (k < LENGTH - e)).float() * LOWEST,
        0.7,
    ),
}
NO_INTERVALS = {"holes", "first keys and a window", "dense"} | {*list(MASKS)[-3:]}
"""Some query's keys have gaps, or the mask is no formula of integers."""


def packed_batch(lengths):
    generator = torch.Generator().manual_seed(len(lengths[0]))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids = torch.randint(VOCABULARY, positions.shape, generator=generator)
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


PACKED = [packed_batch([(9, 14, 1, 1, 1), (26,)]), packed_batch([(3, 23), (5, 5, 15, 1)])]


def without_cache(model, batch):
    return model(**batch, use_cache=False)
