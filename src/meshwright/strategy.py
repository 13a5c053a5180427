"""The options of a run. Importing this module does not load torch."""

import math
from dataclasses import dataclass
from numbers import Real

from meshwright.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How a run is carried out.

    Attributes:
        clip_grad_norm: Scale the gradients so that their global 2-norm is at most this.
        compile: Compile the local graphs with Inductor. `False` runs them operation by operation.
    """

    clip_grad_norm: float | None = None
    compile: bool = True

    def __post_init__(self) -> None:
        limit = self.clip_grad_norm
        if limit is not None and (
            isinstance(limit, bool) or not isinstance(limit, Real) or math.isnan(limit) or limit <= 0
        ):
            raise InputError(
                f"clip_grad_norm is {limit!r}. Give a number above 0, or None for no clipping."
            )
        if not isinstance(self.compile, bool):
            raise InputError(f"compile is {self.compile!r}. Give True or False.")
