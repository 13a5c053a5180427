"""One call of a run, such as `run(batch, beta=0.1)`: its mode, its batch and its keywords."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from meshwright.api.batch import Batch, Part
from meshwright.capture.capture import TracedStep
from meshwright.errors import BatchError, InputError

Mode = Literal["train", "no_grad", "eval", "predict"]
""""no_grad" is a training call under `torch.no_grad()`: the loss alone, with dropout as it is."""
MODES: tuple[Mode, ...] = ("train", "eval", "predict")

_EXACT_IN_FLOAT = 1 << 24


class Turn(NamedTuple):
    """The place of a batch among those whose gradients are added up for one update.

    Attributes:
        weight: What its gradient is multiplied by.
        rewrite: In static mode, gives the step to run in place of the one that was traced.
        folds_masks: Whether a mask that holds only ones is captured as a constant.
    """

    number: int = 0
    is_last: bool = True
    weight: float = 1.0
    rewrite: Callable[[TracedStep], TracedStep] = lambda step: step
    folds_masks: bool = True

    def outline(self) -> str:
        if self[:3] == Turn()[:3]:
            return ""
        which = "the last" if self.is_last else "not the last"
        return f" as batch {self.number} of an update ({which}), with the weight {self.weight}"


@dataclass(frozen=True, eq=False)
class RunCall:
    """`scalars` are the keywords that become tensors, and `flags` the others.

    `sample` is added to the seed, so that calls with no step between them draw other numbers.
    `gather` gives a tensor whose parts lie on several ranks, whole, by its name.
    """

    mode: Mode
    batch: Batch
    scalars: Mapping[str, Tensor]
    flags: Mapping[str, Any]
    sample: int = 0
    turn: Turn = field(default_factory=Turn)
    gather: Callable[[str], Tensor] | None = None

    @classmethod
    def of(
        cls, mode: Mode, batch: Any, keywords: Mapping[str, Any], real: torch.dtype
    ) -> "RunCall":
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

    def numbers_of(self, name: str) -> Tensor:
        """A whole tensor. A call that is only planned may not have it, and any numbers then do."""
        part = self.parts()[name]
        if part.layout is not None and self.gather is not None:
            return self.gather(name)
        if part.layout is None and not part.local.is_meta:
            return part.local
        return torch.zeros(part.shape, dtype=part.type.dtype, device="cpu")

    def outline(self) -> str:
        scalars = {name: Part.of(item).type for name, item in self.scalars.items()}
        keywords = f" {scalars | dict(self.flags)}" if scalars or self.flags else ""
        return f"{self.mode} on {self.batch.outline()}{keywords}{self.turn.outline()}"
