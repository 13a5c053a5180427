"""Writes a distributed checkpoint, which is atomic: it exists only once it is whole.

Each rank writes its boxes to a new file of its own. Rank 0 then collects where they lie, and
replaces the index. Only after that are the files of an older checkpoint removed.
"""

import io
import os
import pickle
import secrets
import threading
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from meshwright._torch import checkpoint_metadata
from meshwright.checkpoint.boxes import Box
from meshwright.checkpoint.index import DATA_FILE, NAME, Chunk, Entry, Index, Omitted, Record
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointError
from meshwright.files import durable, explaining_write_errors, replace_file
from meshwright.ir.call import TensorType

TENSOR = "<tensor>"
"""In the nested dicts of `rest`, this marks the place of a tensor that is saved by itself."""


class TensorShards(NamedTuple):
    """A tensor's global type, and the boxes of it that this rank writes."""

    type: TensorType
    boxes: Sequence[Box]


class CheckpointWrite:
    """A checkpoint under way. Every rank makes one, for a folder that all can see, and finishes it.

    `rest` is all but the tensors, and is taken from rank 0. In the `background`, a thread writes
    copies of the tensors, and the caller may change them at once.
    """

    def __init__(
        self,
        folder: Path,
        tensors: Mapping[str, TensorShards],
        rest: Any,
        transport: Transport,
        background: bool = False,
        omitted: Omitted | None = None,
    ) -> None:
        self._folder, self._transport, self._omitted = folder, transport, omitted
        token = transport.broadcast_object(secrets.token_hex(8))
        self._path = folder / f"__{transport.rank}_{token}.distcp"
        if transport.rank:  # The others report only what they write, and may need no file.
            tensors = {name: tensor for name, tensor in tensors.items() if tensor.boxes}
        self._written: Future[tuple[Record | None, dict[str, Entry]]] = Future()
        with transport.failing_together():
            data = _loadable(rest) if transport.rank == 0 else None
            if background:
                tensors = {
                    name: TensorShards(
                        type, [Box(corner, _own_copy(part)) for corner, part in boxes]
                    )
                    for name, (type, boxes) in tensors.items()
                }
        if background:
            threading.Thread(target=self._write, args=(tensors, data), daemon=True).start()
        else:
            self._write(tensors, data)

    def _write(self, tensors: Mapping[str, TensorShards], rest: bytes | None) -> None:
        path = self._path
        if rest is None and not tensors:
            self._written.set_result((None, {}))
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with durable(path) as file:
                record = None if rest is None else _append(file, path, rest)
                entries = {name: _entry(file, path, tensor) for name, tensor in tensors.items()}
            self._written.set_result((record, entries))
        except Exception as error:
            self._written.set_exception(error)

    def is_writing(self) -> bool:
        """Whether `finish` would have to wait for this rank's disk."""
        return not self._written.done()

    def finish(self) -> None:
        """Wait for every rank's part, and make the checkpoint visible."""
        folder, transport = self._folder, self._transport
        try:
            with transport.failing_together(), explaining_write_errors(folder):
                record, entries = self._written.result()
            by_rank = transport.gather_object(entries)
            with transport.failing_together(), explaining_write_errors(folder):
                if record is not None:
                    index = Index(_merged(by_rank), record, self._omitted)
                    _commit(folder, index)
        except CheckpointError:
            with suppress(OSError):
                self._path.unlink()
            transport.largest(0)  # the space is free again before any rank raises
            raise
        if record is not None:
            with suppress(OSError):  # The checkpoint is whole. A failure now costs only space.
                replace_file(folder / ".metadata", _for_torch(index))
                used = index.files()
                for old in folder.iterdir():
                    if DATA_FILE.fullmatch(old.name) and old.name not in used:
                        old.unlink()
        transport.largest(0)  # no rank begins another save while rank 0 tidies up


def _own_copy(data: torch.Tensor) -> torch.Tensor:
    """A compact copy on the CPU. `torch.save` would write the whole buffer behind a view."""
    return data.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _serialised(item: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(item, buffer)
    return buffer.getvalue()


def _loadable(rest: Any) -> bytes:
    """Loading runs no code, so find out now if it would have to."""
    try:
        data = _serialised(rest)
        torch.load(io.BytesIO(data), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        cause = next((line for line in str(error).splitlines() if "GLOBAL" in line), str(error))
        cause = cause.split(". ")[0].strip()
        raise CheckpointError(
            f"the state of the optimizer or of `extra` cannot be saved ({cause}). "
            "Keep it to tensors, numbers, strings, lists and dicts."
        ) from None
    return data


def _append(file: BinaryIO, path: Path, data: bytes) -> Record:
    record = Record(path.name, file.tell(), len(data), zlib.crc32(data))
    file.write(data)
    return record


def _entry(file: BinaryIO, path: Path, tensor: TensorShards) -> Entry:
    chunks = []
    for corner, data in tensor.boxes:
        record = _append(file, path, _serialised(_own_copy(data)))
        chunks.append(Chunk(corner, tuple(data.shape), record))
    return Entry(tensor.type.shape, str(tensor.type.dtype).removeprefix("torch."), tuple(chunks))


def _merged(by_rank: Sequence[Mapping[str, Entry]]) -> dict[str, Entry]:
    first: dict[str, Entry] = {}
    chunks: dict[str, list[Chunk]] = {}
    for entries in by_rank:
        for name, entry in entries.items():
            first.setdefault(name, entry)
            chunks.setdefault(name, []).extend(entry.chunks)
    return {name: entry._replace(chunks=tuple(chunks[name])) for name, entry in first.items()}


def _commit(folder: Path, index: Index) -> None:
    unlisted = index.files().difference(os.listdir(folder))  # NFS may list an older state
    if unseen := sorted(name for name in unlisted if not (folder / name).exists()):
        raise CheckpointError(
            f"rank 0 cannot see {unseen[0]} in {folder}. Give every rank the same folder, on a "
            "file system that all hosts share."
        )
    replace_file(folder / NAME, index.to_json().encode())


def _for_torch(index: Index) -> bytes:
    """The index as torch.distributed.checkpoint reads it. We never read it: it is a pickle."""
    tensors = {
        name: (
            entry.shape,
            getattr(torch, entry.dtype),
            [
                (c.corner, c.shape, c.record.file, c.record.offset, c.record.length)
                for c in entry.chunks
            ],
        )
        for name, entry in index.tensors.items()
    }
    return pickle.dumps(checkpoint_metadata(tensors))
