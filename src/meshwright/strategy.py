"""`Strategy`: the options that say how a run uses its mesh, such as ZeRO and mixed precision.

Each field is declared once, with `_option`. That declaration also makes it a key of run configs
and a flag of the command, and tells resuming and the search for a layout how to treat it.
Importing this module does not load torch.
"""

# ruff: noqa: RUF009  (`_option` gives a `dataclasses.field`)

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

from meshwright.errors import InputError
from meshwright.limits import MOST, check_limit

Schedule = Literal["auto", "1f1b", "gpipe", "interleaved", "zero_bubble", "zbv"]
Recompute = Literal["none", "selective", "full"]
ContextExchange = Literal["auto", "all_gather", "all_to_all"]
Precision = Literal["fp32", "bf16", "fp16", "fp8"]


class _Values(NamedTuple):
    """The values that a field takes: a test for them, and their description in an error."""

    accepts: Callable[[Any], bool]
    description: str


def _is_count(number: Any) -> bool:
    return type(number) is int and number >= 1


def _is_positive(number: Any) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and float(number) > 0


def _one_of(literal: Any) -> _Values:
    return _Values(get_args(literal).__contains__, f"one of {', '.join(get_args(literal))}")


_COUNT = _Values(_is_count, "a whole number from 1")
_SWITCH = _Values(lambda value: isinstance(value, bool), "True or False")
_NAMES = _Values(
    lambda names: isinstance(names, list | tuple) and all(isinstance(n, str) for n in names),
    "a list of names",
)


def _option(
    default: Any,
    values: _Values,
    help: str,
    *,
    decides_numbers: bool,
    searched: bool = False,
    per_mesh: bool = False,
) -> Any:
    """Declare a field of `Strategy`.

    Args:
        help: What `meshwright train --help` says of the field's flag.
        decides_numbers: Another value makes another run, which may not resume from this one's
            folder. It is false for a field that only moves work around, or changes rounding.
        searched: `search` and `--mesh auto` choose the value.
        per_mesh: The value suits only the mesh that it was written for, and is dropped with it.
    """
    facts = {"decides_numbers": decides_numbers, "searched": searched, "per_mesh": per_mesh}
    return field(default=default, metadata={"values": values, "help": help, **facts})


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How a run is carried out. But for precision and clipping, no field changes its numbers.

    docs/strategy.md explains each field.
    """

    micro_batches: int = _option(
        1,
        _COUNT,
        "Cut each batch into this many parts, for gradient accumulation and pipelines.",
        decides_numbers=False,
        searched=True,
    )
    sharding_stage: int = _option(
        0,
        _Values(lambda stage: type(stage) is int and 0 <= stage <= 3, "0, 1, 2 or 3"),
        "ZeRO over `dp`, `ep` and `cp`: 1 shards optimizer state, 2 gradients too, 3 weights too.",
        decides_numbers=False,
        searched=True,
    )
    sharding_degree: int | None = _option(
        None,
        _Values(lambda degree: degree is None or _is_count(degree), "a number from 1"),
        "Shard within groups of this many `dp` ranks. The default is all of them.",
        decides_numbers=False,
        per_mesh=True,
    )
    sequence_parallel: bool | None = _option(
        None,
        _Values(lambda value: isinstance(value, bool | None), "True, False or None"),
        "Split norms and residuals along the sequence over `tp`. The default leaves it to the "
        "planner.",
        decides_numbers=False,
    )
    context_exchange: ContextExchange = _option(
        "auto",
        _one_of(ContextExchange),
        "How attention communicates over `cp`: all_gather of keys and values in blocks, all_to_all "
        "over heads, or auto for the one that is predicted faster.",
        decides_numbers=False,
        per_mesh=True,
    )
    schedule: Schedule = _option(
        "auto",
        _one_of(Schedule),
        "The order of a pipeline's work: 1f1b, gpipe, interleaved, zero_bubble or zbv. With auto, "
        "it is the one that is predicted to be fastest.",
        decides_numbers=False,
        searched=True,
        per_mesh=True,
    )
    virtual_stages: int | None = _option(
        None,
        _Values(lambda count: count is None or _is_count(count), _COUNT.description),
        "Stages on each pipeline rank. The default is 2 for zbv, and 1 for another named schedule.",
        decides_numbers=False,
        searched=True,
        per_mesh=True,
    )
    pipeline_cuts: tuple[str, ...] = _option(
        (),
        _NAMES,
        "The first module of each stage but the first. The default cuts by cost.",
        decides_numbers=False,
        per_mesh=True,
    )
    recompute: Recompute = _option(
        "none",
        _one_of(Recompute),
        "What the backward pass computes again: none, selective or full.",
        decides_numbers=False,
        searched=True,
    )
    offload_optimizer: bool = _option(
        False,
        _SWITCH,
        "Keep the optimizer's state in the host's memory, and stream it through each update.",
        decides_numbers=False,
    )
    offload_activations: bool = _option(
        False,
        _SWITCH,
        "Keep what the backward pass needs in the host's memory, until its block is next.",
        decides_numbers=False,
    )
    precision: Precision = _option(
        "fp32",
        _one_of(Precision),
        "fp32, or bf16 or fp16 compute with fp32 master weights and gradient sums. fp8 is bf16 "
        "with the products of linear layers in 8 bits.",
        decides_numbers=True,
    )
    autocast: bool = _option(
        False,
        _SWITCH,
        "With low precision, keep the weights in fp32 and cast them for each operation.",
        decides_numbers=False,
    )
    high_precision_ops: tuple[str, ...] = _option(
        (), _NAMES, "Names of torch functions that must compute in fp32.", decides_numbers=False
    )
    low_precision_ops: tuple[str, ...] = _option(
        (),
        _NAMES,
        "Names of torch functions that must compute in the low precision.",
        decides_numbers=False,
    )
    loss_scale: float = _option(
        65536.0,
        _Values(lambda scale: _is_positive(scale) and scale < math.inf, "a number above 0"),
        "The first loss scale in fp16. It halves on overflow, and doubles after 2000 steps "
        "without one.",
        decides_numbers=False,
    )
    clip_grad_norm: float | None = _option(
        None,
        _Values(
            lambda limit: limit is None or _is_positive(limit),
            "a number above 0, or None for no clipping",
        ),
        "Scale the gradients so that their global 2-norm is at most this.",
        decides_numbers=True,
    )
    compile: bool = _option(
        True,
        _SWITCH,
        "Compile the local graphs with Inductor. `False` runs them operation by operation.",
        decides_numbers=False,
    )
    cuda_graphs: bool = _option(
        False,
        _SWITCH,
        "Replay the passes of a repeated step as one CUDA graph, so that the host keeps up.",
        decides_numbers=False,
    )
    bitwise: bool = _option(
        False,
        _SWITCH,
        "Give the same bits whatever `dp`, `pp`, the schedule and the ZeRO stage are.",
        decides_numbers=False,
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value, values = option.name, getattr(self, option.name), option.metadata["values"]
            if not values.accepts(value):
                raise InputError(f"{name} is {value!r}. Give {values.description}.")
            if name in MOST:
                check_limit(name, value, name)
            if values is _NAMES:
                object.__setattr__(self, name, tuple(value))
        self._check_combinations()

    @property
    def stages_per_rank(self) -> int:
        return self.virtual_stages or (2 if self.schedule == "zbv" else 1)

    def _check_combinations(self) -> None:
        if self.sharding_degree not in (None, 1) and not self.sharding_stage:
            raise InputError("sharding_degree needs a sharding_stage. Give that 1, 2 or 3.")
        if self.schedule == "zbv" and self.stages_per_rank != 2:
            raise InputError(
                f'the schedule "zbv" has two stages on each rank, but virtual_stages is '
                f"{self.virtual_stages}. Give virtual_stages=2."
            )
        for name in ("autocast", "low_precision_ops"):
            if getattr(self, name) and self.precision == "fp32":
                raise InputError(f'{name} needs a low precision. Give precision "bf16" or "fp16".')
        if self.loss_scale != Strategy.loss_scale and self.precision != "fp16":
            raise InputError('loss_scale is for precision="fp16" alone. Leave it out.')
        if self.bitwise and self.cuda_graphs:
            raise InputError(
                "bitwise scales its sums anew in each step, and cuda_graphs would keep one scale. "
                "Leave one of them out."
            )
        if both := sorted({*self.high_precision_ops} & {*self.low_precision_ops}):
            raise InputError(
                f"{both[0]} is in both high_precision_ops and low_precision_ops. Keep it in one."
            )


def fields_where(fact: str) -> list[str]:
    """The names of the fields for which a keyword of `_option`, such as "searched", is true."""
    return [option.name for option in fields(Strategy) if option.metadata[fact]]


def changed_fields(strategy: Strategy) -> dict[str, Any]:
    """The fields that do not have their default, with their values."""
    values = ((option, getattr(strategy, option.name)) for option in fields(strategy))
    return {option.name: value for option, value in values if value != option.default}


def measuring_norm(strategy: Strategy) -> Strategy:
    """The same strategy, but it reports the gradient norm: an infinite limit clips nothing."""
    return replace(strategy, clip_grad_norm=strategy.clip_grad_norm or math.inf)


SEARCHED = tuple(sorted(fields_where("searched"), key=lambda name: name != "sharding_stage"))
"""The fields that a search chooses, in the order in which it prints them: the ZeRO stage first."""
