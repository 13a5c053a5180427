"""Weighting several batches so that their loss is that of one batch with all of their rows.

Before any batch is computed, each one's step is traced, and traced again with its rows repeated.
Comparing the two shows which Python numbers count rows, such as the divisor of a mean. Those, and
the counts that the graph makes from the batch alone, are added up over the batches. Each batch then
runs a graph that reads the totals in their place.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor

from meshwright.api.accumulation.rewrite import SHARE, Rewritten, rewritten
from meshwright.api.accumulation.row_sums import RowSums, row_sums
from meshwright.api.accumulation.sites import Argument, Site, Sites, evaluate, refusal
from meshwright.api.accumulation.weighting import Results
from meshwright.api.batch import Part
from meshwright.api.call import RunCall, Turn
from meshwright.api.call_agreement import Agreement, Gatherer
from meshwright.api.engine import Engine, Reading
from meshwright.api.specification import Specification
from meshwright.api.trees import map_leaves
from meshwright.capture.capture import TracedStep
from meshwright.comm.transport import digest
from meshwright.errors import ONE_ORDER, CaptureError, InputError
from meshwright.introspection.python_state import leaving_no_trace
from meshwright.ir.node import Value
from meshwright.layout.mesh import Mesh
from meshwright.layout.pieces import FOLDS
from meshwright.layout.placement import Layout, Pending, Placement, Split
from meshwright.layout.random import draw_key
from meshwright.runtime.optimizer import Updater

T = TypeVar("T")
_GRAPHS_KEPT = 64
_OTHER_PATH = "Make it do the same for every batch"


@dataclass(frozen=True, eq=False)
class _Traced:
    """A step's graph, with the Python numbers and the outside tensors that it had in one call."""

    sites: Sites
    inputs: Mapping[str, Tensor]
    numbers: Mapping[Argument, float]
    constants: Mapping[Value, Tensor]

    def difference(self, other: "_Traced") -> str:
        """Where two traces of one batch differ, if they do."""
        if sites := _differing_sites(self, other):
            return str(min(sites))
        if changed := [at for at, number in self.numbers.items() if number != other.numbers[at]]:
            return next((str(at[0]) for at in changed if not math.isnan(self.numbers[at])), "")
        ours, theirs = self.constants.values(), other.constants.values()
        is_same = len(ours) == len(theirs) and all(map(_same, ours, theirs))
        return "" if is_same else "a tensor from outside the model"


@dataclass(frozen=True, eq=False)
class _Survey:
    """What a probe has shown of one batch's step.

    Attributes:
        times: How often the probe had the batch's rows.
        powers: Each number that changes with the rows is proportional to this power of theirs.
    """

    traced: _Traced
    times: int
    sums: RowSums
    powers: Mapping[Argument, int]


class _Recent(dict[Hashable, Any]):
    def remember(self, key: Hashable, item: T) -> T:
        self.pop(key, None)
        self[key] = item
        if len(self) > _GRAPHS_KEPT:
            del self[next(iter(self))]
        return item

    def made(self, key: Hashable, make: Callable[[], T]) -> T:
        return self.remember(key, self[key] if key in self else make())


class AsOneBatch:
    """It belongs to a run, and remembers what it has found out about the last graphs."""

    def __init__(self, spec: Specification, mesh: Mesh, engine: Engine, updater: Updater) -> None:
        self._spec, self._mesh, self._engine, self._updater = spec, mesh, engine, updater
        self._transport = updater.store.transport
        self._sites, self._sums, self._surveys, self._graphs = (_Recent() for _ in range(4))

    def weighting(self, calls: Sequence[RunCall]) -> "_Totals":
        """Every rank calls this, with calls that they have agreed on."""
        transport, failure = self._transport, None
        gatherers = [Gatherer(call, self._mesh, transport, lambda: None) for call in calls]
        try:
            with_rows = _tensors_with_rows(calls)
            calls, surveys = self._surveys_of(calls, gatherers, with_rows)
            graphs = [self._rewritten(survey.traced.sites, survey) for survey in surveys]
            _check_alike(surveys, graphs)
        except Exception as error:
            failure = error
        for gatherer in gatherers:
            gatherer.raise_if_settled()
        Agreement(failure or calls[0], Reading(""), "", None, transport).call()
        if not transport.same_everywhere(digest([graph.captured.identity for graph in graphs])):
            raise InputError(
                "the ranks compute different losses, or compute the terms in different orders. "
                f"Make each change to the model and the loss on every rank. {ONE_ORDER}"
            )
        read = [{i.name for i in s.traced.sites.inputs if i.kind == "batch"} for s in surveys]
        common = sorted(set.union(*read) - with_rows)
        others = [[self._whole(call.batch.parts[name]) for call in calls] for name in common]
        known = list(map(self._count_inputs, calls, surveys, graphs))
        with transport.failing_together():
            for name, (first, *rest) in zip(common, others):
                if not all(_same(first, tensor) for tensor in rest):
                    raise _no_rows(name)
            totals = _totals(surveys, graphs, known)
        turns = [
            call.turn._replace(rewrite=functools.partial(self._step, survey, totals, len(calls)))
            for call, survey in zip(calls, surveys)
        ]
        return _Totals(turns, graphs[0], [o.name for o in surveys[0].traced.sites.outputs.values()])

    def _surveys_of(
        self, calls: Sequence[RunCall], gatherers: Sequence[Gatherer], with_rows: frozenset[str]
    ) -> tuple[Sequence[RunCall], list[_Survey]]:
        """Gives also the calls as they are to be made."""
        spec, rows, read = self._spec, sum(call.batch.rows for call in calls), set[str]()
        with leaving_no_trace(spec.model, spec.loss_fn, spec.forward_fn) as state:

            def trace(call: RunCall, times: int) -> _Traced:
                gather = gatherers[call.turn.number]
                step = self._engine.trace(_probe(call, with_rows, times, gather, read))
                state.load()
                step.clear_caches()
                return self._traced(step)

            surveys = [self._survey(call, with_rows, rows, trace) for call in calls]
            if read & with_rows and len({call.batch.unpadded for call in calls}) > 1:
                # Their paths are going to be compared, and a mask of ones would change those.
                calls = [_with_padded_masks(call) for call in calls]
                surveys = [self._survey(call, with_rows, rows, trace) for call in calls]
        if read & with_rows:
            _check_reads(surveys, [call.batch.rows for call in calls], min(read & with_rows))
        return calls, surveys

    def _traced(self, step: TracedStep) -> _Traced:
        sites = self._sites.made(step.captured, lambda: Sites(step.captured))
        return _Traced(sites, step.inputs, sites.numbers(step.inputs), sites.constants(step.inputs))

    def _survey(
        self,
        call: RunCall,
        with_rows: frozenset[str],
        rows: int,
        trace: Callable[[RunCall, int], _Traced],
    ) -> _Survey:
        """The probe has at least as many rows as all batches together."""
        own, least = trace(call, 1), max(2, -(-rows // call.batch.rows))
        key = own.sites.captured, with_rows
        known: _Survey | None = self._surveys.get(key)
        if known is not None and known.times >= least and not own.difference(known.traced):
            return self._surveys.remember(key, replace(known, traced=own))
        _refuse_changed_inputs(own.sites)
        times = _unused_prime(own.sites, least)
        try:
            probe = trace(call, times)
        except CaptureError as error:
            raise refusal(
                f"the step fails when the rows of {', '.join(sorted(with_rows))} are repeated",
                "Let it take any number of rows, and keep what has no rows out of the batch",
            ) from error
        powers = _powers(own, probe, times)
        repeated = [i.value for i in probe.sites.inputs if i.name in with_rows]
        repeated += _repeated_constants(own, probe, times)
        sums = self._sums.made(
            (probe.sites.captured, times, *repeated), lambda: row_sums(probe.sites, times, repeated)
        )
        return self._surveys.remember(key, _Survey(own, times, sums, powers))

    def _rewritten(self, sites: Sites, survey: _Survey) -> Rewritten:
        key = sites.captured, survey.sums, *survey.powers
        return self._graphs.made(key, lambda: rewritten(sites, survey.sums, survey.powers))

    def _whole(self, part: Part) -> Tensor:
        if part.layout is None:
            return part.local
        return part.in_layout(Layout.replicated(self._mesh), self._transport)

    def _count_inputs(
        self, call: RunCall, survey: _Survey, graph: Rewritten
    ) -> dict[Value, Tensor]:
        """What a batch's counts are computed from, whole on every rank."""
        known, parts, updater = {}, call.parts(), self._updater
        for each in graph.count_inputs:
            if each.kind == "random":
                key = draw_key(updater.seed + call.sample, updater.attempts, each.name)
                known[each.value] = torch.tensor(key, device="cpu")
            elif each.kind in ("batch", "scalar") and each.name in parts:
                known[each.value] = self._whole(parts[each.name])
            else:
                known[each.value] = self._whole(Part.of(survey.traced.inputs[each.name]))
        return known

    def _step(
        self,
        survey: _Survey,
        totals: Mapping[Site | Argument, Tensor],
        count: int,
        step: TracedStep,
    ) -> TracedStep:
        """The step to run in place of the one that a batch's Python has just made."""
        traced = self._traced(step)
        if where := traced.difference(survey.traced):
            raise refusal(f"the step changes from one batch to the next, in {where}", _OTHER_PATH)
        graph = self._rewritten(traced.sites, survey)
        inputs = {i.name: totals[key].to(i.value.type.dtype) for key, i in graph.totals.items()}
        inputs[SHARE] = torch.tensor(1 / count, dtype=graph.share.value.type.dtype, device="cpu")
        return replace(step, captured=graph.captured, inputs={**step.inputs, **inputs})


@dataclass
class _Totals:
    """A `Weighting`. `names` has the results in the order in which the loss gives them."""

    turns: Sequence[Turn]
    graph: Rewritten
    names: Sequence[str]

    def combine(self, parts: Sequence[Results]) -> Results:
        graph = self.graph
        results = {
            name: _joined(placement, [part[name] for part in parts])
            for name, placement in graph.results.items()
        }
        known = {value: results[name] for name, value in graph.parts.items()}
        evaluate(graph.late, known, next(iter(results.values())).device)
        results |= {name: known[value] for name, value in graph.late_results.items()}
        return {name: results[name] for name in self.names if name in results}


def _joined(placement: Placement, parts: Sequence[Tensor]) -> Tensor:
    if isinstance(placement, Pending):
        return functools.reduce(FOLDS[placement.reduction], parts)
    return torch.cat(list(parts), placement.dim) if isinstance(placement, Split) else parts[-1]


def _same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    second = second.to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _no_rows(name: str) -> Exception:
    return refusal(
        f"{name} differs between them, and is not a tensor with one entry for each row",
        "Give them all the same one (for a count, the total over all of them)",
    )


def _tensors_with_rows(calls: Sequence[RunCall]) -> frozenset[str]:
    """The rest of the batches is that of the one batch too, so they must agree about it."""
    first, *others = batches = [call.batch for call in calls]
    for name in sorted({n for batch in others for n in batch.parts.keys() ^ first.parts.keys()}):
        raise refusal(f"only some of them have {name}", "Give them all the same entries")
    numbers: list[dict[str, object]] = [{} for _ in batches]
    for batch, found in zip(batches, numbers):
        map_leaves(batch.tree, found.__setitem__)
    for path in dict.fromkeys(path for found in numbers for path in found):
        items = [found.get(path) for found in numbers]
        if any(isinstance(item, int | float) for item in items) and len(set(items)) > 1:
            raise _no_rows(f"batch.{path}")
    return frozenset(name for name in first.parts if all(b.has_rows(name) for b in batches))


def _refuse_changed_inputs(sites: Sites) -> None:
    changed = {o.name for o in sites.captured.graph.outputs if o.kind == "update"}
    for each in (i for i in sites.inputs if i.name in changed and i.kind != "batch"):
        name = each.name if each.kind == "buffer" else "a tensor from outside the model"
        raise refusal(
            f"the step changes {name} and computes with it, so each batch would see another one",
            "Change it between the updates",
        )


def _unused_prime(sites: Sites, least: int) -> int:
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


def _probe(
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


def _with_padded_masks(call: RunCall) -> RunCall:
    turn = call.turn._replace(folds_masks=False)
    return replace(call, batch=replace(call.batch, unpadded=frozenset()), turn=turn)


def _differing_sites(first: _Traced, second: _Traced) -> set[Site]:
    numbers = {site for site, _ in first.numbers.keys() ^ second.numbers.keys()}
    return numbers | (first.sites.arithmetic ^ second.sites.arithmetic)


def _powers(own: _Traced, probe: _Traced, times: int) -> dict[Argument, int]:
    if sites := _differing_sites(own, probe):
        raise refusal(f"{min(sites)} computes otherwise for another number of rows", _OTHER_PATH)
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


def _repeated_constants(own: _Traced, probe: _Traced, times: int) -> list[Value]:
    """The tensors that the step makes from Python's data, and that have an entry for each row."""
    found = []
    for tensor, (value, theirs) in zip(own.constants.values(), probe.constants.items()):
        if tensor.ndim and tensor.shape != theirs.shape:
            tensor = torch.cat([tensor] * times)
            found.append(value)
        if not _same(tensor, theirs) or len(own.constants) != len(probe.constants):
            raise refusal(
                "the step makes a tensor from Python's data, which changes with the rows",
                "Put that tensor into the batch",
            )
    return found


def _check_alike(surveys: Sequence[_Survey], graphs: Sequence[Rewritten]) -> None:
    """All batches must have the same sums over their rows, and do the same with them."""

    def sums(survey: _Survey, graph: Rewritten) -> dict[Any, object]:
        found: dict[Any, object] = {key: i.value.type for key, i in graph.totals.items()}
        found |= dict.fromkeys((*survey.sums.shared, *survey.sums.late), True)
        found |= {at: (found[at], power) for at, power in survey.powers.items()}
        for output in (o for o in graph.captured.graph.outputs if o.kind == "result"):
            placement, shape = graph.results[output.name], list(output.value.shape)
            if isinstance(placement, Split):
                shape[placement.dim : placement.dim + 1] = [-1]
            found[Site("result", "", "", output.name)] = placement, shape
        return found

    first, ours = surveys[0], sums(surveys[0], graphs[0])
    for survey, graph in zip(surveys[1:], graphs[1:]):
        theirs = sums(survey, graph)
        for key in (key for key in (*ours, *theirs) if ours.get(key) != theirs.get(key)):
            raise refusal(
                f"{key if isinstance(key, Site) else key[0]} has another shape or another meaning "
                "in some of them",
                "Pad them to one length",
            )
        for at, number in first.traced.numbers.items():
            other = survey.traced.numbers.get(at, number)
            if other != number and at[0] in first.sums.after_sums and at not in first.powers:
                raise refusal(
                    f"{at[0]} takes the number {number:g} in one of them and {other:g} in another",
                    "Divide by one count, such as `numel()` or `mask.sum()`",
                )


def _check_reads(surveys: Sequence[_Survey], rows: Sequence[int], name: str) -> None:
    """The Python has read the batch, so what differs between batches may come from their numbers.

    One batch would have one path, and one value for each number. A number that grows with the rows
    need not be a sum over them, as the larger of two counts is not, unless it is a size.
    """
    remedy = "Compute with the tensor itself, without `.item()` or `if`"
    first = surveys[0]
    for survey in surveys[1:]:
        for site in sorted(_differing_sites(first.traced, survey.traced)):
            raise refusal(f"the step reads {name}, and only some of them compute {site}", remedy)
    for at in first.traced.numbers:
        numbers = [survey.traced.numbers[at] ** first.powers.get(at, 1) for survey in surveys]
        sizes = [(count, s.traced.sites.elements_before(at[0])) for count, s in zip(rows, surveys)]
        options = zip(*sizes) if at in first.powers else [[1] * len(surveys)]
        ratios = ([number / size for number, size in zip(numbers, each)] for each in options)
        if not any(all(math.isclose(r, each[0], rel_tol=1e-6) for r in each) for each in ratios):
            raise refusal(
                f"the step reads {name}, and {at[0]} takes a Python number that may come from it",
                remedy,
            )


def _totals(
    surveys: Sequence[_Survey], graphs: Sequence[Rewritten], known: Sequence[dict[Value, Tensor]]
) -> dict[Site | Argument, Tensor]:
    """A count may read the totals of those before it, as a variance reads the mean."""
    totals: dict[Site | Argument, Tensor] = {}
    devices = {tensor.device for each in known for tensor in each.values() if not tensor.is_cpu}
    device = next(iter(devices), torch.device("cpu"))
    for graph, values in zip(graphs, known):
        values[graph.share.value] = torch.tensor(1 / len(graphs), dtype=torch.float64, device="cpu")
    for key in graphs[0].totals:
        if isinstance(key, Site):
            for graph, values in zip(graphs, known):
                evaluate(graph.counts[key][1], values, device)
            terms = [values[graph.counts[key][0]] for graph, values in zip(graphs, known)]
            totals[key] = _joined(Pending(surveys[0].sums.counts[key]), terms)
        else:
            power = surveys[0].powers[key]
            total = math.fsum(survey.traced.numbers[key] ** power for survey in surveys) ** power
            totals[key] = torch.tensor(total, dtype=torch.float64, device="cpu")
            if not graphs[0].totals[key].value.type.dtype.is_floating_point and total % 1:
                raise refusal(f"{key[0]} takes a fraction of the rows", "Compute it as a tensor")
        for graph, values in zip(graphs, known):
            values[graph.totals[key].value] = totals[key]
    return totals
