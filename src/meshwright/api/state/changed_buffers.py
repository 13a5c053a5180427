"""Buffers that have come, gone or taken another shape since a run was made.

A model that is built anew does not have them so. A checkpoint therefore lists them, and a load puts
them in place instead of copying into them. Of these, only what a `state_dict()` has is kept.
"""

from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn

from meshwright.api.specification import Specification


def _persistent(model: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    for path, module in model.named_modules():
        for key, buffer in module._buffers.items():
            if key not in module._non_persistent_buffers_set:
                yield f"{path}.{key}" if path else key, buffer


def changed_buffers(spec: Specification) -> dict[str, Tensor | None]:
    """In name order, with the tensor of each that is to be kept."""
    now = {name: spec.tensor(name) for name in spec.buffers}
    persistent, known = dict(_persistent(spec.model)), set(map(id, now.values()))
    names = {n for n, s in spec.first_buffers.items() if n not in now or now[n].shape != s}
    names |= {
        name
        for name, buffer in persistent.items()
        if buffer is not None and name not in spec.first_buffers and id(buffer) not in known
    }
    return {name: persistent.get(name) for name in sorted(names)}


def put_buffers(spec: Specification, names: Collection[str], saved: Mapping[str, Tensor]) -> None:
    """One of `names` that was not saved becomes None, if a `state_dict()` would have had it."""
    persistent = dict(_persistent(spec.model))
    for name in names:
        path, _, key = name.rpartition(".")
        if name in saved and name in spec.slots:
            spec.put(name, saved[name])
        elif name in saved or name in persistent:
            spec.model.get_submodule(path).register_buffer(key, saved.get(name))
