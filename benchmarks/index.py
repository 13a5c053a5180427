"""How long it takes to open 10 million documents, and to put all their samples in order.

The tokens are a sparse file of zeros, so this needs only the 200 MB of the index on the disk.
"""

import os
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

from meshwright.data.corpus import CorpusSpec, from_token_files
from meshwright.data.tokens.sources import find_sources

DOCUMENTS, LENGTH, BATCH = 10_000_000, 4096, 1024

with tempfile.TemporaryDirectory() as folder:
    os.environ["MESHWRIGHT_CACHE"] = folder  # so that the order is built, and not found
    lengths = np.random.RandomState(0).randint(1, 2000, DOCUMENTS).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8")
    with Path(folder, "tokens.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1))
        for array in lengths, 2 * (ends - lengths), np.arange(DOCUMENTS + 1, dtype="<i8"):
            array.tofile(file)
    with Path(folder, "tokens.bin").open("wb") as file:
        file.truncate(2 * int(ends[-1]))

    began, steps = time.perf_counter(), int(ends[-1]) // (LENGTH * BATCH)
    request = CorpusSpec(LENGTH, BATCH, steps, 0, (949, 50, 1), {}, 1)
    corpus = from_token_files(find_sources(Path(folder, "tokens")), 32000, request)
    print(f"{corpus.tokens:,} tokens for {steps:,} steps: {time.perf_counter() - began:.1f} s")
