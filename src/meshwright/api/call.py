"""One call of a run, and making sure that all ranks make the same one."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

import torch
from torch import Tensor

from meshwright.api.batch import Batch, Part, checksum
from meshwright.errors import BatchError, InputError
from meshwright.layout.transport import Transport

Mode = Literal["train", "eval", "predict"]
MODES: tuple[Mode, ...] = ("train", "eval", "predict")

_ALWAYS_COMPARED_BYTES = 1 << 20
_EXACT_IN_FLOAT = 1 << 24


@dataclass(frozen=True, eq=False)
class Call:
    """`scalars` are the keywords that may change from step to step; `flags` are the others."""

    mode: Mode
    batch: Batch
    scalars: Mapping[str, Tensor]
    flags: Mapping[str, Any]

    @classmethod
    def of(cls, mode: Mode, batch: Any, keywords: Mapping[str, Any], real: torch.dtype) -> "Call":
        scalars, flags = {}, {}
        for name, item in sorted(keywords.items()):
            if isinstance(item, bool | str | None):
                flags[name] = item
            elif isinstance(item, Tensor):
                scalars[name] = item.detach()
            elif isinstance(item, Integral) and abs(int(item)) > _EXACT_IN_FLOAT:
                scalars[name] = torch.tensor(int(item), device="cpu")
            elif isinstance(item, Real):
                scalars[name] = torch.tensor(float(item), dtype=real, device="cpu")
            else:
                raise InputError(
                    f"{name} is {item!r}. Give a number, a tensor, a flag or a string."
                )
        call = cls(mode, Batch.of(batch), scalars, flags)
        if not call.batch.rows:
            raise BatchError("the batch has no rows. Give at least one.")
        return call

    def parts(self) -> dict[str, Part]:
        return {**self.batch.parts, **{name: Part.of(item) for name, item in self.scalars.items()}}

    def outline(self) -> str:
        scalars = {name: Part.of(item).type for name, item in self.scalars.items()}
        return f"{self.mode} on {self.batch.outline()} {scalars | dict(self.flags) or ''}".strip()


def agreed(
    call: Call | Exception, setting: tuple[str, str], thorough: bool | None, transport: Transport
) -> Call:
    """The call, once it is known that every rank makes it. Otherwise all ranks raise.

    This costs one small all-reduce between the hosts. Numbers are compared when `thorough`, and
    whenever they are few and not on a GPU; with None, never. `setting` stands for the state of
    the model and of the optimizer.
    """
    view: tuple[Any, ...] = ()
    if isinstance(call, Call):
        sums = {
            name: checksum(part.local)
            for name, part in call.parts().items()
            if part.layout is None
            and transport.world_size > 1
            and thorough is not None
            and (thorough or (part.local.is_cpu and part.type.bytes <= _ALWAYS_COMPARED_BYTES))
        }
        view = (call.outline(), setting, sums)
    digest = int.from_bytes(hashlib.blake2b(repr(view).encode(), digest_size=7).digest(), "little")
    if not transport.same_everywhere(digest) or isinstance(call, Exception):
        with transport.failing_together():
            if isinstance(call, Exception):
                raise call
        _raise_difference(transport.share(view))
    assert isinstance(call, Call)
    batch = call.batch
    masks = [name for name in batch.masks() if batch.parts[name].mark is None]
    ones = {name for name in masks if bool((batch.parts[name].local == 1).all())}
    if any(name not in view[2] for name in masks):
        ones = ones.intersection(*transport.share(ones))
    return replace(call, batch=replace(batch, unpadded=frozenset(ones)))


def _raise_difference(views: list[tuple[Any, ...]]) -> None:
    outline, setting, sums = views[0]
    for rank, (their_outline, their_setting, their_sums) in enumerate(views):
        if their_outline != outline:
            raise BatchError(
                f"the ranks make different calls. Rank 0: {outline}. Rank {rank}: {their_outline}. "
                "Give every rank the same global batch, or its own rows through run.shard_batch."
            )
        if their_setting[1] != setting[1]:
            raise InputError(
                f"the optimizer has {setting[1]} on rank 0, and {their_setting[1]} on rank {rank}. "
                "Make each change, such as a scheduler's step, on every rank."
            )
        if their_setting != setting:
            raise InputError(
                f"the model on rank {rank} differs from that on rank 0, in an attribute, in train "
                "or eval mode, or in which parameters are trained. Make each change on every rank."
            )
        for name in sums.keys() | their_sums.keys():
            if sums.get(name) != their_sums.get(name):
                raise BatchError(
                    f"{name} on rank {rank} differs from {name} on rank 0. A plain tensor is the "
                    "global batch, the same on every rank: remove any DistributedSampler and seed "
                    "the loader alike, or pass each rank's own rows through run.shard_batch."
                )
