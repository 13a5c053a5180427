"""Checkpoints for the user's own loop: nested dicts of plain and distributed tensors."""

import atexit
import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.checkpoint.boxes import Box, boxes_of, whole_box
from meshwright.checkpoint.index import NAME
from meshwright.checkpoint.reading import Reader
from meshwright.checkpoint.writing import TENSOR, CheckpointWrite, TensorShards
from meshwright.comm.transport import Transport
from meshwright.dynamic.tensors import MeshTensor, layout_of, local_in, shards_of, wrap
from meshwright.errors import CheckpointError, warn
from meshwright.ir.call import TensorType
from meshwright.job.current import current_transport
from meshwright.layout.placement import Layout

_unfinished: dict[Transport, "AsyncSave"] = {}


class AsyncSave:
    """A checkpoint that a thread is writing. It can be loaded only once it is finished.

    The next save or load finishes it, and so does the end of the script.
    """

    def __init__(self, write: CheckpointWrite, path: Path, transport: Transport) -> None:
        self._write, self._transport, self.path = write, transport, path
        self._error: CheckpointError | None = None

    def result(self) -> None:
        """Wait for every rank's part, and finish the checkpoint. Every rank calls this."""
        if _unfinished.get(self._transport) is self:
            del _unfinished[self._transport]
            try:
                self._write.finish()
            except CheckpointError as error:
                self._error = error
        if self._error is not None:
            raise self._error


def finish_saving(transport: Transport) -> None:
    if (save := _unfinished.get(transport)) is not None:
        save.result()


def drop_saving(transport: Transport) -> None:
    """For a rank that has failed, or has left its job."""
    if (save := _unfinished.pop(transport, None)) is not None:
        warn(f"the checkpoint {save.path} is left unfinished. Call result() on its save earlier.")


def _at_exit() -> None:
    for transport in list(_unfinished):
        if not hasattr(sys, "last_value") and (transport.world_size == 1 or dist.is_initialized()):
            finish_saving(transport)
        drop_saving(transport)


def save_state_dict(
    state_dict: Mapping[Any, Any], path: str | os.PathLike[str], *, async_save: bool = False
) -> AsyncSave | None:
    """Write a checkpoint that any mesh can load. Every rank calls this, with one shared folder.

    Plain tensors, and values that are not tensors, are taken from rank 0. With `async_save`, this
    copies the tensors to the host and returns, and a thread writes them.
    """
    transport, tensors = _transport_of(state_dict), {}
    finish_saving(transport)
    for name, tensor in _tensors(state_dict):
        boxes = (
            whole_box(tensor) if transport.rank == 0 and not isinstance(tensor, MeshTensor) else []
        )
        if isinstance(tensor, MeshTensor):
            layout = layout_of(tensor).reduced()
            local = local_in(tensor, layout, transport).contiguous()
            if layout.is_first_replica(transport.rank):
                boxes = _boxes(local, tensor, layout, transport)
        tensors[name] = TensorShards(TensorType.of(tensor), boxes)
    with transport.failing_together():
        for name, (_, own) in tensors.items() if Path(path, NAME).exists() else ():
            if any(box.data.isnan().any() for box in own):
                raise CheckpointError(
                    f"{name} holds NaN, and would replace the checkpoint in {path}. Load that one, "
                    "or save to another folder."
                )
    folder, rest = Path(path), {"outline": _outline(state_dict)}
    if not async_save:
        CheckpointWrite(folder, tensors, rest, transport).finish()
        return None
    write = CheckpointWrite(folder.absolute(), tensors, rest, transport, background=True)
    _unfinished[transport] = AsyncSave(write, folder, transport)
    atexit.unregister(_at_exit)  # the last to be registered runs first, while the job is whole
    atexit.register(_at_exit)
    return _unfinished[transport]


@torch.no_grad()
def load_state_dict(state_dict: MutableMapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Fill `state_dict` from a checkpoint: its tensors in place, and its other values anew.

    A dict in it that is empty, such as the state of a new optimizer, gets all that was saved there,
    as whole plain tensors. A checkpoint that is damaged, or does not fit, changes nothing.
    """
    transport = _transport_of(state_dict)
    finish_saving(transport)
    with transport.failing_together():
        reader = Reader(Path(path))
        changes = list(_changes(reader, state_dict, reader.rest().get("outline", {}), ""))
    for target, key, value in changes:
        if isinstance(target.get(key), Tensor):
            target[key].copy_(value)
        else:
            target[key] = value


def _changes(
    reader: Reader, target: MutableMapping[Any, Any], saved: Mapping[Any, Any], prefix: str
) -> Iterator[tuple[MutableMapping[Any, Any], Any, Any]]:
    """Each dict, key and new value. `saved` is the outline of what was saved there."""
    for key in list(target) or saved:
        name, given = f"{prefix}{key}", target.get(key)
        if key not in saved or (isinstance(given, Tensor) and saved[key] != TENSOR):
            raise CheckpointError(
                f"the checkpoint {reader.folder} has no {name}. It has {list(saved)[:8]} there."
            )
        if isinstance(saved[key], dict):
            if not isinstance(given, MutableMapping):
                yield target, key, (given := {})
            yield from _changes(reader, given, saved[key], f"{name}.")
        else:
            yield target, key, _read(reader, name, given) if saved[key] == TENSOR else saved[key][0]


def _read(reader: Reader, name: str, given: Any) -> Tensor:
    """The saved tensor, in the layout of the one that is given."""
    shape, dtype = reader.types[name]
    if isinstance(given, Tensor) and tuple(given.shape) != shape:
        raise CheckpointError(
            f"{name} has the shape {list(given.shape)}, and {list(shape)} in the checkpoint "
            f"{reader.folder}. Build the model as it was built then."
        )
    if not isinstance(given, MeshTensor):
        return reader.whole(name)
    layout, transport = layout_of(given).reduced(), shards_of(given).transport
    size = layout.local_shape(shape, transport.rank) if transport.rank in layout.mesh else (0,)
    local = torch.empty(size, dtype=dtype, device=transport.device)
    reader.fill(name, _boxes(local, given, layout, transport))
    return wrap(local, shape, layout, transport)


def _tensors(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, item in state.items():
        if isinstance(item, Mapping):
            yield from _tensors(item, f"{prefix}{key}.")
        elif isinstance(item, Tensor):
            yield f"{prefix}{key}", item


def _outline(item: Any) -> Any:
    """The nesting, with a mark for each tensor, and each other value in a list of one."""
    if isinstance(item, Mapping):
        return {key: _outline(inner) for key, inner in item.items()}
    return TENSOR if isinstance(item, Tensor) else [item]


def _transport_of(state: Mapping[Any, Any]) -> Transport:
    marked = (tensor for _, tensor in _tensors(state) if isinstance(tensor, MeshTensor))
    return next((shards_of(tensor).transport for tensor in marked), None) or current_transport()


def _boxes(local: Tensor, tensor: Tensor, layout: Layout, transport: Transport) -> list[Box]:
    region = layout.region(tuple(tensor.shape), transport.rank)
    return boxes_of(local, region, 0) if local.numel() else []
