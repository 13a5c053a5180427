"""Judging each step of a run against one device that takes the same step from the same weights.

Two right runs drift apart, and Adam makes a whole update out of a gradient that is mere rounding.
Starting each step afresh keeps both out of the comparison, so step 50 is judged as sharply as
step 1. If the starting weights are the same and so is every step, it is the same run.

For each tensor, with x its value on one device at the highest precision:

    error     = |run - x|
    noise     = the largest |y - x| among one-device passes y at the run's precision
    tolerance = margin * max(noise, eps * |x|)
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshwright.checkpoint.boxes import whole_box
from meshwright.errors import InputError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.planner.plan import Plan
from meshwright.verification import locations
from meshwright.verification.case import Case
from meshwright.verification.diagnosis import Mismatch
from meshwright.verification.findings import Check, Difference, RunRecord
from meshwright.verification.parallel_runs import Snapshot
from meshwright.verification.reference import PLAIN, OneDevice, Pass, Tensors, Variant
from meshwright.verification.shards import ObservedShards, distance, magnitude

MARGIN, LOW_PRECISION_MARGIN = 10, 4

_HEADROOM = 16
_REORDERED = Variant(pieces=4)
_SECOND_LOOK = tuple(Variant(pieces, seed) for seed, pieces in enumerate((1, 2, 3, 8) * 3))
"""More samples of the noise, taken while an error is past half of its tolerance."""


@dataclass
class _Comparison:
    """Where `right` is wanted exactly, there is no margin. `least` bounds the tolerance below."""

    kind: str
    name: str
    found: ObservedShards
    right: Tensor
    margin: float = 0
    noise: float = 0
    before: Tensor | None = None
    error: float = field(init=False)
    size: float = field(init=False)
    eps: float = 0
    least: float = 0

    def __post_init__(self) -> None:
        self.size = magnitude(self.right)
        apart = distance(self.found.whole, self.right) if self.found.fits else math.inf
        self.error = max([apart, *self.found.drift.values()])
        self.eps = self.eps or _eps(self.found)
        if self.before is None or not self.margin:
            self.least = self.margin * self.eps * self.size
        else:  # An update is far smaller than its weight, which is rounded only once or twice.
            update = distance(self.before, self.right)
            self.least = self.eps * (self.margin * update + 2 * self.size)

    def sample(self, other: Tensor | None) -> None:
        if other is not None and self.eps and other.shape == self.right.shape:
            apart = distance(other, self.right)
            self.noise = max(self.noise, apart if apart < math.inf else 0)

    @property
    def tolerance(self) -> float:
        return max(self.margin * self.noise, self.least)

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance and not self.found.drift


class Judge:
    """It compares one run with the reference. It lives on rank 0, and gets each rank's snapshot."""

    def __init__(
        self, case: Case, mesh: ProcessMesh, name: str, plan: Plan | None, exact: torch.dtype
    ) -> None:
        self._case, self._mesh, self._plan = case, mesh.grid, plan
        self._plain = OneDevice(case, mesh.transport)
        self._exact = OneDevice(case, mesh.transport, exact)
        self._margin = MARGIN if case.strategy.precision == "fp32" else LOW_PRECISION_MARGIN
        self.record = RunRecord(name)
        self.is_finite = True

    def start(self, ranks: Sequence[Snapshot]) -> None:
        weights = [
            _Comparison("starting weight", name, _shards(ranks, "weights", name, right), right)
            for name, right in self._plain.weights().items()
        ]
        self._conclude(0, [*weights, *self._copies(ranks, weights)])
        self._follow(weights)

    def step(self, step: int, ranks: Sequence[Snapshot]) -> None:
        first, before = ranks[0], self._plain.weights()
        exact = self._exact.compute(step, keep=True)
        if not math.isfinite(exact.norm()) and self.record.first_difference is None:
            raise InputError(
                f"the gradient of step {step} is not finite on one device either, so there is "
                "nothing to compare. Lower the learning rate, or mend the model or the batch."
            )
        results, gradients, buffers = self._against(exact, ranks)
        norms = [self._overflow(step, ranks) if first.skipped else self._norm(ranks, gradients)]
        self._measure_noise(step, [*results, *gradients, *buffers], first.loss_scale)
        weights = self._updated(ranks, exact, before)
        copies = self._copies(ranks, weights)
        self._conclude(step, [*results, *gradients, *norms, *weights, *copies, *buffers])
        self._follow([*weights, *buffers])
        self.record.losses.append(float(first.results["loss"][0].data))
        self.record.grad_norms.append(first.grad_norm)
        self.record.moved.update(each.name for each in gradients if each.size)
        self.record.skipped += first.skipped

    def _against(self, exact: Pass, ranks: Sequence[Snapshot]) -> list[list[_Comparison]]:
        first, margin = ranks[0], self._margin
        results = [
            _Comparison("result", name, _shards(ranks, "results", name, right), right, margin)
            for name, right in exact.results.items()
            if name in first.results
        ]
        results.sort(key=lambda comparison: comparison.name == "loss")
        buffers = [
            _Comparison("buffer", name, _shards(ranks, "buffers", name, right), right, margin)
            for name, right in exact.buffers.items()
            if name in first.buffers
        ]
        # Each rank's clipping is undone by its own norm, so that a wrong norm shows as just that.
        unclipping = [1 / self._case.clip_factor(rank.grad_norm) for rank in ranks]
        extra = {name for rank in ranks for name in rank.gradients} - exact.gradients.keys()
        weights = self._exact.weights() if extra else {}
        wanted = exact.gradients | {name: torch.zeros_like(weights[name]) for name in sorted(extra)}
        gradients = []
        for name, right in () if first.skipped else wanted.items():
            found = _shards(ranks, "gradients", name, right)
            unclipped, eps = found.scaled(unclipping), _eps(found)
            gradients.append(_Comparison("gradient", name, unclipped, right, margin, eps=eps))
        return [results, gradients, buffers]

    def _measure_noise(self, step: int, comparisons: list[_Comparison], scale: float) -> None:
        def sample(variant: Variant, keep: bool = False) -> None:
            found = self._plain.compute(step, variant, scale, keep=keep)
            kinds = {"result": found.results, "gradient": found.gradients, "buffer": found.buffers}
            for comparison in comparisons:
                comparison.sample(kinds[comparison.kind].get(comparison.name))

        # The last pass is the one whose changes to the model stay, as they do in the run.
        sample(_REORDERED)
        for variant in _SECOND_LOOK if self.record.first_difference is None else ():
            if all(each.error <= each.tolerance / 2 for each in comparisons):
                break
            sample(variant)
        sample(PLAIN, keep=True)
        # Where one device gives exact zeros, another formula may leave a trace of rounding.
        gradients = [each for each in comparisons if each.kind == "gradient"]
        typical = math.hypot(*(each.size for each in gradients)) / math.sqrt(len(gradients) or 1)
        for each in gradients:
            each.noise = each.noise or each.eps * typical

    def _overflow(self, step: int, ranks: Sequence[Snapshot]) -> _Comparison:
        """A step may be skipped only where one device comes near to overflowing too."""
        near = self._plain.compute(step, scale=ranks[0].loss_scale * _HEADROOM)
        held = {r: whole_box(torch.tensor(rank.skipped)) for r, rank in enumerate(ranks)}
        wanted = torch.tensor(not math.isfinite(near.norm()))
        return _Comparison("overflow", "", ObservedShards((), held), wanted)

    def _norm(self, ranks: Sequence[Snapshot], gradients: list[_Comparison]) -> _Comparison:
        """Check the norm against the run's own gradients, so that bf16 rounding hides nothing."""
        wholes = [comparison.found.whole for comparison in gradients]
        right = [float(whole.double().norm()) for whole in wholes]
        rounded = [float(whole.float().norm()) for whole in wholes]
        total = math.hypot(*right)
        noise = sum(abs(a - b) * a for a, b in zip(right, rounded)) / (total or 1)
        held = {r: whole_box(torch.tensor(rank.grad_norm)) for r, rank in enumerate(ranks)}
        wanted = torch.tensor(total, dtype=torch.float64)
        return _Comparison("gradient norm", "", ObservedShards((), held), wanted, MARGIN, noise)

    def _updated(
        self, ranks: Sequence[Snapshot], exact: Pass, before: Tensors
    ) -> list[_Comparison]:
        """Check the update. The reference's optimizer is given the run's own gradients."""
        if not ranks[0].skipped:
            given = {n: _shards(ranks, "gradients", n, g).whole for n, g in exact.gradients.items()}
            self._plain.update(given)
            self._exact.update(given)
        rounded, comparisons = self._plain.weights(), []
        for name, right in self._exact.weights().items():
            found = _shards(ranks, "weights", name, right)
            comparisons.append(_Comparison("weight", name, found, right, MARGIN, 0, before[name]))
            comparisons[-1].sample(rounded[name])
        return comparisons

    def _copies(
        self, ranks: Sequence[Snapshot], weights: list[_Comparison]
    ) -> Iterator[_Comparison]:
        for weight in weights:
            found = _shards(ranks, "in_use", weight.name, weight.right)
            if found.parts:
                right = weight.found.whole.to(found.whole.dtype)
                before = None if weight.before is None else weight.before.to(right.dtype)
                yield _Comparison("copy in use", weight.name, found, right, before=before)

    def _follow(self, state: list[_Comparison]) -> None:
        """Load the run's weights and buffers into the reference, for its next step."""
        tensors = {each.name: each.found.whole for each in state if each.found.fits}
        self.is_finite = all(each.error < math.inf for each in state)
        self._plain.load(tensors)
        self._exact.load(tensors)

    def _conclude(self, step: int, comparisons: list[_Comparison]) -> None:
        for each in comparisons:
            kind, name, module = locations.named(each.kind, each.name)
            size = each.size or 1
            check = Check(kind, name, step, each.error / size, each.tolerance / size, each.passes)
            self.record.add(check)
            if not each.passes and self.record.first_difference is None:
                count = self._case.strategy.micro_batches
                wrong = Mismatch(
                    each.found, each.right, each.tolerance, self._mesh, count, each.before
                )
                self.record.first_difference = Difference(
                    run=self.record.name,
                    step=step,
                    kind=kind,
                    tensor=name,
                    module=module,
                    layout=locations.layout(self._plan, kind, name, module),
                    ranks=wrong.ranks(),
                    error=check.error,
                    tolerance=check.tolerance,
                    pattern=wrong.pattern(),
                )


def _shards(ranks: Sequence[Snapshot], kind: str, name: str, like: Tensor) -> ObservedShards:
    return ObservedShards.of(name, like.shape, [getattr(rank, kind) for rank in ranks])


def _eps(found: ObservedShards) -> float:
    """Of the type in which a run keeps such a tensor. Whole numbers have none."""
    dtype = found.whole.dtype
    is_real = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps if is_real else 0.0
