"""Reads any part of a checkpoint's tensors, and checks it. No code from the files is ever run."""

import io
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from meshwright.checkpoint.boxes import Box, overlap, whole_box
from meshwright.checkpoint.index import Record, damaged, read_index
from meshwright.ir.call import TensorType


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self._index = folder, read_index(folder)
        self.omitted = self._index.omitted
        self.types: dict[str, TensorType] = {}
        for name, entry in self._index.tensors.items():
            dtype = getattr(torch, entry.dtype, None)
            if not isinstance(dtype, torch.dtype):
                raise damaged(folder, f"{name} has the unknown type {entry.dtype!r}")
            self.types[name] = TensorType(entry.shape, dtype)

    def rest(self) -> Any:
        return self._load(self._index.rest)

    def fill(self, name: str, boxes: Sequence[Box]) -> None:
        """Write every element of the boxes from intact bytes, or raise with only some written."""
        found = 0
        for chunk in self._index.tensors[name].chunks if boxes else ():
            saved = None  # A chunk is read only if some box overlaps it.
            for corner, data in boxes:
                if shared := overlap(corner, tuple(data.shape), chunk.corner, chunk.shape):
                    saved = self._load(chunk.record) if saved is None else saved
                    found += data[shared[0]].copy_(saved[shared[1]]).numel()
        if found != sum(box.data.numel() for box in boxes):
            raise damaged(self.folder, f"part of {name} is missing")

    def whole(self, name: str) -> torch.Tensor:
        shape, dtype = self.types[name]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self.fill(name, whole_box(tensor))
        return tensor

    def _bytes(self, record: Record) -> bytes:
        try:
            with (self.folder / record.file).open("rb") as file:
                file.seek(record.offset)
                data = file.read(record.length)
        except OSError as error:
            raise damaged(self.folder, f"{record.file}: {error.strerror}") from None
        if (len(data), zlib.crc32(data)) != (record.length, record.crc32):
            raise damaged(self.folder, f"{record.file} is cut short, or has been changed")
        return data

    def _load(self, record: Record) -> Any:
        try:
            return torch.load(io.BytesIO(self._bytes(record)), "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise damaged(self.folder, f"{record.file} holds more than plain data") from None
