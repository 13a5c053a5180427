"""Lists the meshes and strategies that the search considers for a number of devices."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from meshwright.layout.mesh import AXES
from meshwright.limits import MOST
from meshwright.program import schedules
from meshwright.strategy import SEARCHED, Strategy

_BESIDE_THE_SCHEDULE = [field for field in SEARCHED if field not in ("schedule", "virtual_stages")]
_SHORTEST_PIECE, _LONG_PIECE = 2048, 8192
"""The fewest tokens of a sequence on each rank of `cp`: inside a host, and across hosts."""


class Candidate(NamedTuple):
    pp: int
    dp: int
    ep: int
    cp: int
    tp: int
    sharding_stage: int
    micro_batches: int
    schedule: Any
    virtual_stages: int
    recompute: Any

    @property
    def sizes(self) -> tuple[int, ...]:
        return self[: len(AXES)]

    def strategy(self, base: Strategy) -> Strategy:
        chosen = replace(base, **{field: getattr(self, field) for field in _BESIDE_THE_SCHEDULE})
        if self.pp == 1:
            return chosen
        return schedules.with_schedule(chosen, self.schedule, self.virtual_stages)

    def mesh(self) -> dict[str, int]:
        return {axis: size for axis, size in zip(AXES, self.sizes) if size > 1} or {"dp": 1}


@dataclass(frozen=True)
class SearchSpace:
    """What the user has fixed, and what the model and the hardware allow.

    Attributes:
        axes: The sizes that are fixed.
        strategy: Has the values of the fields named in `fixed`.
        experts: A number that divides those of all layers; 1 in a model with none.
        length: The length of the longest sequence in attention.
    """

    axes: Mapping[str, int]
    strategy: Strategy
    fixed: frozenset[str]
    is_dynamic: bool
    rows: int
    couples_rows: bool
    most_stages: int
    experts: int
    length: int
    devices_per_host: int

    def candidates(self, devices: int) -> Iterator[Candidate]:
        """The simpler ones come first."""
        for pp, dp, ep, cp, tp in self._meshes(devices):
            zero = range(bool(self.strategy.sharding_degree), 4 if dp * ep * cp > 1 else 1)
            for recompute, stage, count, (schedule, virtual) in itertools.product(
                self._own("recompute", ("none", "selective", "full")),
                self._own("sharding_stage", zero),
                self._own("micro_batches", self._counts(math.ceil(self.rows / dp / ep))),
                self._pipelines(pp),
            ):
                if pp == 1 or schedules.takes(schedule, pp, count):
                    yield Candidate(pp, dp, ep, cp, tp, stage, count, schedule, virtual, recompute)

    def _own(self, field: str, options: Any) -> Any:
        return [getattr(self.strategy, field)] if field in self.fixed else options

    def _meshes(self, devices: int) -> Iterator[tuple[int, int, int, int, int]]:
        """`tp` stays inside a host, and so does `cp` unless long pieces outweigh its traffic."""
        host = devices if devices <= self.devices_per_host else self.devices_per_host
        pieces = (1, *(2**n for n in range(1, (self.length // _SHORTEST_PIECE).bit_length())))
        options: dict[str, Any] = {
            "cp": pieces,
            "ep": _divisors(self.experts),
            "tp": _divisors(host),
        }
        options["pp"] = range(1, self.most_stages + 1)
        own = ([self.axes[axis]] if axis in self.axes else sizes for axis, sizes in options.items())
        for cp, ep, tp, pp in itertools.product(*own):
            dp, rest = divmod(devices, pp * ep * cp * tp)
            is_far = cp > 1 and "cp" not in self.axes and host % (cp * tp)
            if is_far and self.length < cp * _LONG_PIECE:
                continue
            is_allowed = dp == self.axes.get("dp", dp) and dp and not rest
            if is_allowed and not dp % (self.strategy.sharding_degree or 1):
                yield pp, dp, ep, cp, tp

    def _counts(self, share: int) -> list[int]:
        """Micro-batch counts that give a power of two rows, and a few that divide rows evenly."""
        if self.couples_rows:
            return [1]
        sizes = {2**power for power in range(share.bit_length())}
        sizes |= {size for size in _divisors(share) if size <= 8 or share // size <= 8}
        return sorted({min(math.ceil(share / size), MOST["micro_batches"]) for size in sizes})

    def _pipelines(self, pp: int) -> list[tuple[Any, int]]:
        own = self.strategy
        named = "1f1b" if own.schedule == "auto" else own.schedule, own.stages_per_rank
        if pp == 1:
            is_wanted = own.pipeline_cuts or not schedules.is_plain(own)
            return [] if is_wanted and "pp" not in self.axes else [named]
        options = list(schedules.WORTH_TRYING)
        if "virtual_stages" in self.fixed and own.virtual_stages:
            names = (name for name, v in options if (v > 1) == (own.virtual_stages > 1))
            options = [(name, own.virtual_stages) for name in names]
        if "schedule" in self.fixed and own.schedule != "auto":
            options = [option for option in options if option[0] == own.schedule] or [named]
        return [
            (name, virtual)
            for name, virtual in dict.fromkeys(options)
            if pp * virtual <= self.most_stages
            and (name != "zbv" or virtual == 2)
            and not (self.is_dynamic and name in schedules.SPLITTING)
            and len(own.pipeline_cuts) in (0, pp * virtual - 1)
        ]


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
