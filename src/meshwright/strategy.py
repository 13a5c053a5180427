"""The options of a run. Importing this module does not load torch."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

from meshwright.errors import InputError
from meshwright.limits import check_limit

Schedule = Literal["1f1b", "gpipe", "interleaved", "zero_bubble", "zbv"]
Recompute = Literal["none", "selective", "full"]
Precision = Literal["fp32", "bf16", "fp16"]

SEARCHED = ("sharding_stage", "micro_batches", "schedule", "virtual_stages", "recompute")
"""The fields that a search chooses."""


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How a run is carried out. But for precision and clipping, no field changes its numbers.

    Attributes:
        micro_batches: Cut each batch into this many parts, for gradient accumulation and pipelines.
        sharding_stage: ZeRO over `dp`, `ep` and `cp`: 1 shards optimizer state, 2 gradients too,
            3 weights too.
        sharding_degree: Shard within groups of this many `dp` ranks. The default is all of them.
        sequence_parallel: Split norms and residuals along the sequence over `tp`. The default
            leaves it to the planner.
        schedule: The order of a pipeline's work: 1f1b, gpipe, interleaved, zero_bubble or zbv.
        virtual_stages: Stages on each pipeline rank.
        pipeline_cuts: The first module of each stage but the first. The default cuts by cost.
        recompute: What the backward pass computes again: none, selective or full.
        precision: fp32, or bf16 or fp16 compute with fp32 master weights and gradient sums.
        autocast: With low precision, keep the weights in fp32 and cast them for each operation.
        high_precision_ops: Names of torch functions that must compute in fp32.
        low_precision_ops: Names of torch functions that must compute in the low precision.
        loss_scale: The first loss scale in fp16. It halves on overflow, and doubles after 2000
            steps without one.
        clip_grad_norm: Scale the gradients so that their global 2-norm is at most this.
        compile: Compile the local graphs with Inductor. `False` runs them operation by operation.
    """

    micro_batches: int = 1
    sharding_stage: int = 0
    sharding_degree: int | None = None
    sequence_parallel: bool | None = None
    schedule: Schedule = "1f1b"
    virtual_stages: int = 1
    pipeline_cuts: tuple[str, ...] = ()
    recompute: Recompute = "none"
    precision: Precision = "fp32"
    autocast: bool = False
    high_precision_ops: tuple[str, ...] = ()
    low_precision_ops: tuple[str, ...] = ()
    loss_scale: float = 65536.0
    clip_grad_norm: float | None = None
    compile: bool = True

    def __post_init__(self) -> None:
        for name in ("pipeline_cuts", "high_precision_ops", "low_precision_ops"):
            names = getattr(self, name)
            listed = isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
            self._require(name, listed, "a list of names")
            object.__setattr__(self, name, tuple(names))
        for name in ("micro_batches", "virtual_stages"):
            self._require(name, _is_count(getattr(self, name)), "a whole number from 1")
            check_limit(name, getattr(self, name), name)
        for name in ("autocast", "compile"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name, kind in (
            ("schedule", Schedule),
            ("recompute", Recompute),
            ("precision", Precision),
        ):
            choices = get_args(kind)
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        stage, degree, limit = self.sharding_stage, self.sharding_degree, self.clip_grad_norm
        self._require("sharding_stage", type(stage) is int and 0 <= stage <= 3, "0, 1, 2 or 3")
        self._require("sharding_degree", degree is None or _is_count(degree), "a number from 1")
        wish = self.sequence_parallel
        self._require("sequence_parallel", isinstance(wish, bool | None), "True, False or None")
        scale = self.loss_scale
        self._require("loss_scale", _is_positive(scale) and scale < math.inf, "a number above 0")
        self._require(
            "clip_grad_norm",
            limit is None or _is_positive(limit),
            "a number above 0, or None for no clipping",
        )
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.sharding_degree not in (None, 1) and not self.sharding_stage:
            raise InputError("sharding_degree needs a sharding_stage. Give that 1, 2 or 3.")
        if self.schedule == "zbv" and self.virtual_stages != 2:
            raise InputError(
                f'the schedule "zbv" has two stages on each rank, but virtual_stages is '
                f"{self.virtual_stages}. Give virtual_stages=2."
            )
        for name in ("autocast", "low_precision_ops"):
            if getattr(self, name) and self.precision == "fp32":
                raise InputError(f'{name} needs a low precision. Give precision "bf16" or "fp16".')
        if self.loss_scale != Strategy.loss_scale and self.precision != "fp16":
            raise InputError('loss_scale is for precision="fp16" alone. Leave it out.')
        if both := sorted({*self.high_precision_ops} & {*self.low_precision_ops}):
            raise InputError(
                f"{both[0]} is in both high_precision_ops and low_precision_ops. Keep it in one."
            )

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"{name} is {getattr(self, name)!r}. Give {wanted}.")


def _is_count(number: Any) -> bool:
    return type(number) is int and number >= 1


def _is_positive(number: Any) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and float(number) > 0
