"""The sample order of docs/data.md, step by step and with no care for speed, and small files."""

import math
import struct

import numpy as np


def write_pair(prefix, documents, dtype="<u2", code=8):
    lengths = np.array([len(document) for document in documents], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    index = np.arange(len(lengths) + 1, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(header + lengths.tobytes() + starts.tobytes() + index.tobytes())
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")


def random_documents(seed, count=100, vocabulary=256, longest=40):
    random = np.random.RandomState(seed)
    return [random.randint(0, vocabulary, random.randint(0, longest)) for _ in range(count)]


def samples(documents, length, wanted, seed):
    tokens, epochs = sum(map(len, documents)), 1
    while (epochs * tokens - 1) // length < wanted:
        epochs += 1
    earlier = ((epochs - 1) * tokens - 1) // length
    apart = epochs > 1 and wanted - earlier < int(0.8 * ((tokens - 1) // length))
    random = np.random.RandomState(seed)

    def shuffled(items):
        items = np.array(items, np.int32)
        random.shuffle(items)
        return items.tolist()

    ids = list(range(len(documents)))
    order = shuffled(ids * (epochs - 1)) + shuffled(ids) if apart else shuffled(ids * epochs)
    stream = [int(token) for number in order for token in documents[number]]
    count = (epochs * tokens - 1) // length
    if apart:
        places = shuffled(range(earlier)) + shuffled(range(earlier, count))
    else:
        places = shuffled(range(count))
    return [stream[j * length : j * length + length + 1] for j in places]


def picks(weights, count):
    taken, found = [0] * len(weights), []
    for item in range(count):
        behind = [weight * max(item, 1) - done for weight, done in zip(weights, taken)]
        source = behind.index(max(behind))
        found.append((source, taken[source]))
        taken[source] += 1
    return found


def blend(sources, weights, length, wanted, seed):
    weights = [weight / sum(weights) for weight in weights]
    cut = [
        samples(documents, length, math.ceil(wanted * weight * 1.005) + 20, seed)
        for documents, weight in zip(sources, weights)
    ]
    return [cut[source][place] for source, place in picks(weights, wanted)]
