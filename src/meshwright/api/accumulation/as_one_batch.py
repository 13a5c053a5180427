"""Weighting several batches so that their loss is that of one batch with all of their rows.

Before any batch is computed, each one's step is traced, and traced again with its rows repeated.
Comparing the two shows which Python numbers count rows, such as the divisor of a mean. Those, and
the counts that the graph makes from the batch alone, are added up over the batches. Each batch then
runs a graph that reads the totals in their place.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from meshwright.api.accumulation.checks import (
    check_alike,
    check_reads,
    differs_without_rows,
    refuse_changed_inputs,
    tensors_with_rows,
)
from meshwright.api.accumulation.probes import (
    ONE_PATH,
    Survey,
    Traced,
    powers_of,
    probe_call,
    repeated_constants,
    same_numbers,
    unused_prime,
)
from meshwright.api.accumulation.rewrite import SHARE, Rewritten, rewritten
from meshwright.api.accumulation.row_sums import row_sums
from meshwright.api.accumulation.sites import Argument, Site, Sites, evaluate, refusal
from meshwright.api.accumulation.weighting import Results
from meshwright.api.batch import Part
from meshwright.api.call import RunCall, Turn
from meshwright.api.call_agreement import Agreement, Gatherer
from meshwright.api.engine import Engine, Reading
from meshwright.api.specification import Specification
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
            with_rows = tensors_with_rows(calls)
            calls, surveys = self._surveys_of(calls, gatherers, with_rows)
            graphs = [self._rewritten(survey.traced.sites, survey) for survey in surveys]
            check_alike(surveys, graphs)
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
                if not all(same_numbers(first, tensor) for tensor in rest):
                    raise differs_without_rows(name)
            totals = _totals(surveys, graphs, known)
        turns = [
            call.turn._replace(rewrite=functools.partial(self._step, survey, totals, len(calls)))
            for call, survey in zip(calls, surveys)
        ]
        return _Totals(turns, graphs[0], [o.name for o in surveys[0].traced.sites.outputs.values()])

    def _surveys_of(
        self, calls: Sequence[RunCall], gatherers: Sequence[Gatherer], with_rows: frozenset[str]
    ) -> tuple[Sequence[RunCall], list[Survey]]:
        """Gives also the calls as they are to be made."""
        spec, rows, read = self._spec, sum(call.batch.rows for call in calls), set[str]()
        with leaving_no_trace(spec.model, spec.loss_fn, spec.forward_fn) as state:

            def trace(call: RunCall, times: int) -> Traced:
                gather = gatherers[call.turn.number]
                step = self._engine.trace(probe_call(call, with_rows, times, gather, read))
                state.load()
                step.clear_caches()
                return self._traced(step)

            surveys = [self._survey(call, with_rows, rows, trace) for call in calls]
            if read & with_rows and len({call.batch.unpadded for call in calls}) > 1:
                # Their paths are going to be compared, and a mask of ones would change those.
                calls = [_with_padded_masks(call) for call in calls]
                surveys = [self._survey(call, with_rows, rows, trace) for call in calls]
        if read & with_rows:
            check_reads(surveys, [call.batch.rows for call in calls], min(read & with_rows))
        return calls, surveys

    def _traced(self, step: TracedStep) -> Traced:
        sites = self._sites.made(step.captured, lambda: Sites(step.captured))
        return Traced(sites, step.inputs, sites.numbers(step.inputs), sites.constants(step.inputs))

    def _survey(
        self,
        call: RunCall,
        with_rows: frozenset[str],
        rows: int,
        trace: Callable[[RunCall, int], Traced],
    ) -> Survey:
        """The probe has at least as many rows as all batches together."""
        own, least = trace(call, 1), max(2, -(-rows // call.batch.rows))
        key = own.sites.captured, with_rows
        known: Survey | None = self._surveys.get(key)
        if known is not None and known.times >= least and not own.difference(known.traced):
            return self._surveys.remember(key, replace(known, traced=own))
        refuse_changed_inputs(own.sites)
        times = unused_prime(own.sites, least)
        try:
            probe = trace(call, times)
        except CaptureError as error:
            raise refusal(
                f"the step fails when the rows of {', '.join(sorted(with_rows))} are repeated",
                "Let it take any number of rows, and keep what has no rows out of the batch",
            ) from error
        powers = powers_of(own, probe, times)
        repeated = [i.value for i in probe.sites.inputs if i.name in with_rows]
        repeated += repeated_constants(own, probe, times)
        sums = self._sums.made(
            (probe.sites.captured, times, *repeated), lambda: row_sums(probe.sites, times, repeated)
        )
        return self._surveys.remember(key, Survey(own, times, sums, powers))

    def _rewritten(self, sites: Sites, survey: Survey) -> Rewritten:
        key = sites.captured, survey.sums, *survey.powers
        return self._graphs.made(key, lambda: rewritten(sites, survey.sums, survey.powers))

    def _whole(self, part: Part) -> Tensor:
        if part.layout is None:
            return part.local
        return part.in_layout(Layout.replicated(self._mesh), self._transport)

    def _count_inputs(self, call: RunCall, survey: Survey, graph: Rewritten) -> dict[Value, Tensor]:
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
        survey: Survey,
        totals: Mapping[Site | Argument, Tensor],
        count: int,
        step: TracedStep,
    ) -> TracedStep:
        """The step to run in place of the one that a batch's Python has just made."""
        traced = self._traced(step)
        if where := traced.difference(survey.traced):
            raise refusal(f"the step changes from one batch to the next, in {where}", ONE_PATH)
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


def _with_padded_masks(call: RunCall) -> RunCall:
    turn = call.turn._replace(folds_masks=False)
    return replace(call, batch=replace(call.batch, unpadded=frozenset()), turn=turn)


def _totals(
    surveys: Sequence[Survey], graphs: Sequence[Rewritten], known: Sequence[dict[Value, Tensor]]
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
