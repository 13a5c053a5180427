"""A probe is a batch with its rows repeated. Its trace shows which Python numbers count rows."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

import torch
from torch import Tensor

from meshwright.api.accumulation.row_sums import RowSums
from meshwright.api.accumulation.sites import Argument, Site, Sites, refusal
from meshwright.api.call import RunCall
from meshwright.api.call_agreement import Gatherer
from meshwright.ir.node import Value

ONE_PATH = "Make it do the same for every batch"


@dataclass(frozen=True, eq=False)
class Traced:
    """A step's graph, with the Python numbers and the outside tensors that it had in one call."""

    sites: Sites
    inputs: Mapping[str, Tensor]
    numbers: Mapping[Argument, float]
    constants: Mapping[Value, Tensor]

    def difference(self, other: "Traced") -> str:
        """Where two traces of one batch differ, if they do."""
        if sites := differing_sites(self, other):
            return str(min(sites))
        if changed := [at for at, number in self.numbers.items() if number != other.numbers[at]]:
            return next((str(at[0]) for at in changed if not math.isnan(self.numbers[at])), "")
        ours, theirs = self.constants.values(), other.constants.values()
        is_same = len(ours) == len(theirs) and all(map(same_numbers, ours, theirs))
        return "" if is_same else "a tensor from outside the model"


@dataclass(frozen=True, eq=False)
class Survey:
    """What a probe has shown of one batch's step.

    Attributes:
        times: How often the probe had the batch's rows.
        powers: Each number that changes with the rows is proportional to this power of theirs.
    """

    traced: Traced
    times: int
    sums: RowSums
    powers: Mapping[Argument, int]


def same_numbers(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    second = second.to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def differing_sites(first: Traced, second: Traced) -> set[Site]:
    numbers = {site for site, _ in first.numbers.keys() ^ second.numbers.keys()}
    return numbers | (first.sites.arithmetic ^ second.sites.arithmetic)


def unused_prime(sites: Sites, least: int) -> int:
    values = [i.value for i in sites.inputs] + [v for n in sites.nodes.values() for v in n.outputs]
    sizes = {size for value in values for size in value.shape if size}
    return next(
        number
        for number in count(least)
        if all(number % factor for factor in range(2, math.isqrt(number) + 1))
        and all(size % number for size in sizes)
    )


@dataclass(frozen=True, eq=False)
class _Watched(RunCall):
    """It notes in `read` each tensor whose numbers the step's Python asks for."""

    read: set[str] = field(default_factory=set)

    def numbers_of(self, name: str) -> Tensor:
        self.read.add(name)
        return super().numbers_of(name)


def probe_call(
    call: RunCall, names: Collection[str], times: int, gather: Gatherer, read: set[str]
) -> RunCall:
    """The call with its rows repeated. A split repeats too, so each part keeps its layout."""

    def whole(name: str) -> Tensor:
        return torch.cat([gather(name)] * times) if name in names else gather(name)

    parts = dict(call.batch.parts)
    for name in names if times > 1 else ():
        local, (rows, *rest) = torch.cat([parts[name].local] * times), parts[name].shape
        parts[name] = replace(parts[name], local=local, shape=(rows * times, *rest), marked=False)
    batch = replace(call.batch, parts=parts, rows=call.batch.rows * times)
    return _Watched(**vars(replace(call, batch=batch, gather=whole)), read=read)


def powers_of(own: Traced, probe: Traced, times: int) -> dict[Argument, int]:
    if sites := differing_sites(own, probe):
        raise refusal(f"{min(sites)} computes otherwise for another number of rows", ONE_PATH)
    powers = {}
    for at, number in own.numbers.items():
        theirs = probe.numbers[at]
        if number == theirs or (math.isnan(number) and math.isnan(theirs)):
            continue
        fitting = (p for p in (1, -1) if math.isclose(number * times**p, theirs, rel_tol=1e-6))
        if (power := next(fitting, None)) is None:
            raise refusal(
                f"{at[0]} takes a Python number that depends on the rows, and is no count of them "
                f"({number:g} for the batch, and {theirs:g} for {times} times its rows)",
                "Compute it as a tensor, from sums over the batch",
            )
        powers[at] = power
    return powers


def repeated_constants(own: Traced, probe: Traced, times: int) -> list[Value]:
    """The tensors that the step makes from Python's data, and that have an entry for each row."""
    found = []
    for tensor, (value, theirs) in zip(own.constants.values(), probe.constants.items()):
        if tensor.ndim and tensor.shape != theirs.shape:
            tensor = torch.cat([tensor] * times)
            found.append(value)
        if not same_numbers(tensor, theirs) or len(own.constants) != len(probe.constants):
            raise refusal(
                "the step makes a tensor from Python's data, which changes with the rows",
                "Put that tensor into the batch",
            )
    return found
