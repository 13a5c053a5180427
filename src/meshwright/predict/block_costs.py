"""Predicts the time and memory of each block of a model for one micro-batch, for `estimate`.

The figures are read off real Programs of the folded Graph, for each `tp` and `recompute`. A "run"
here is a block, or the nodes between two blocks: what `stage_partition.runs_of` gives.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from meshwright.compiler.partition import partition
from meshwright.ir.experts import ROUTED_MM
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value
from meshwright.layout.mesh import Mesh
from meshwright.planner import stage_partition
from meshwright.planner.micro_batches import (
    RowsCoupledError,
    keeping_rows_together,
)
from meshwright.planner.plan import Plan
from meshwright.planner.planning import PlanRequest, make_plan
from meshwright.planner.stages import by_marks, staged
from meshwright.predict import durations
from meshwright.predict.folding import folded
from meshwright.predict.hardware import Hardware
from meshwright.predict.kernels import kernel_of
from meshwright.predict.memory import Setting
from meshwright.predict.timeline import RankProgram, Timeline, walk
from meshwright.program.program import Accumulate, Compute, Program, Reduce
from meshwright.runtime.buckets import ParameterTypes, Sharding, make_buckets
from meshwright.strategy import Strategy

_MANY_ROWS = 8


@dataclass(frozen=True)
class Costs:
    """An entry for each run of nodes that pipeline stages are made of, on one rank.

    Attributes:
        saved: Bytes that its forward pass leaves for the backward.
        scratch: The most bytes that it takes on top of those.
        put_off: Bytes that stay alive if a zero-bubble schedule defers its weight gradients.
        weights: The elements of its parameters. `of_experts` are those of them that `ep` divides.
        passed_on: Bytes of the hidden state that leaves it.
    """

    forward: np.ndarray
    backward: np.ndarray
    saved: np.ndarray
    scratch: np.ndarray
    put_off: np.ndarray
    weights: np.ndarray
    of_experts: np.ndarray
    passed_on: np.ndarray


class BlockCosts:
    """Programs are made for one row and for a few. Other numbers of rows are extrapolated.

    Attributes:
        most_stages: The most pipeline stages that the model can be cut into.
        couples_rows: Whether micro-batches would change the result, and so are not carried out.
        offloads: Whether activations are offloaded. `costs` are those of a run that keeps them.
        doubled_share: The share of the weights that has a master copy in another type.
        keys: For each run, the bytes of one row's keys and values.
        routed: For each run, the bytes of one row that go to experts.
        expert_seconds: For each run, how long the experts' products take for one row.
    """

    def __init__(
        self,
        graph: Graph,
        types: dict[str, ParameterTypes],
        rows: int,
        strategy: Strategy,
        hardware: Hardware,
        setting: Setting,
    ) -> None:
        self._types, self.rows, self.offloads = types, rows, strategy.offload_activations
        self._strategy = replace(strategy, offload_activations=False)
        self.hardware, self.setting = hardware, setting
        self._short, stand_ins = folded(graph)
        starts = strategy.pipeline_cuts
        runs = stage_partition.runs_of(graph, starts)
        self._named = stage_partition.at_named_starts(runs, starts) if starts else None
        self.most_stages = len(starts) + 1 if starts else stage_partition.most_stages(runs)
        self._work = stage_partition.work_of(runs, graph)
        blocks = [run[0].origin.block for run in runs]
        totals = defaultdict[str, float](float)
        for block, work in zip(blocks, self._work):
            totals[block] += work
        self._blocks = [stand_ins.get(block, block) for block in blocks]
        self._shares = np.array([w / max(totals[b], 1) for b, w in zip(blocks, self._work)])
        names = graph.parameter_names()
        self._read, self._passed_on = _first_read(names, runs), _passed_on(runs) / rows
        routed = [[n for n in run if n.call.op == ROUTED_MM] for run in runs]
        attending = [[n.call.inputs for n in run if n.call.name == "attention"] for run in runs]
        self._of_experts = {names.get(node.inputs[1]) for run in routed for node in run}
        self.experts = math.gcd(*(node.inputs[1].shape[0] for run in routed for node in run)) or 1
        self.length = max((q.shape[2] for run in attending for q, *_ in run), default=0)
        self.keys = np.array([sum(2 * k.bytes for _, k, *_ in run) for run in attending]) / rows
        self.routed = (
            np.array([sum(n.inputs[0].type.bytes for n in run[:1]) for run in routed]) / rows
        )
        self.expert_seconds = np.array([sum(map(self._seconds, run)) for run in routed]) / rows
        self._sizes = {i.name: i.value.type.numel for i in graph.inputs if i.kind == "parameter"}
        self._twins = {name: _twin(name, stand_ins) for name in self._sizes}
        total = max(sum(self._sizes.values()), 1)
        self.trained_share = sum(n for k, n in self._sizes.items() if types[k].trained) / total
        self.widths = next(t[:2] for t in types.values() if t.trained)
        doubled = (n for k, n in self._sizes.items() if types[k].master != types[k].compute)
        self.doubled_share = sum(doubled) / total
        self.couples_rows = _couples_rows(self._short, rows)
        self.costs, self.stages = cache(self._costs), cache(self._stages)
        self._measured, self._planned = cache(self._measure), cache(self._plan)

    def _seconds(self, product: Node) -> float:
        return durations.kernel_seconds(self.hardware, kernel_of(product.call, 0))

    def _stages(self, count: int) -> np.ndarray:
        """The stage of each run."""
        return np.array((count > 1 and self._named) or stage_partition.balanced(self._work, count))

    def _costs(self, tp: int, recompute: str, rows: float) -> Costs:
        """Under `cp`, `rows` may be below 1: a rank has only that share of a sequence."""
        many = min(self.rows, _MANY_ROWS)
        if rows < 1:
            one = self._measured(tp, recompute, 1)
            shrunk = Costs(*(column * rows for column in vars(one).values()))
            return replace(shrunk, weights=one.weights, of_experts=one.of_experts)
        if rows in (1, many):
            return self._measured(tp, recompute, int(rows))
        one, other = (self._measured(tp, recompute, n) for n in (1, many))
        slope = (rows - 1) / (many - 1)
        pairs = zip(vars(one).values(), vars(other).values())
        return Costs(*(a + np.maximum(b - a, 0) * slope for a, b in pairs))

    def _plan(self, tp: int, rows: int) -> tuple[Graph, Plan]:
        mesh = Mesh.of({"dp": math.ceil(self.rows / rows), "tp": tp})
        graph = staged(self._short, *by_marks(self._short, mesh), by_position=False, stored={})
        shapes = {i.name: i.value.shape for i in graph.inputs if i.kind == "parameter"}
        request = PlanRequest(mesh, shapes, sequence_parallel=self._strategy.sequence_parallel)
        return graph, make_plan(graph, request)

    def _measure(self, tp: int, recompute: str, rows: int) -> Costs:
        graph, plan = self._planned(tp, rows)
        strategy = replace(self._strategy, bitwise=False, recompute=recompute)  # type: ignore[arg-type]
        buckets = make_buckets(plan.parameters, self._types, (), Sharding(), 0)
        program = partition(graph, plan, 1, buckets, strategy, self.hardware.device, 0)
        steps = tuple(step for step in program.steps if not isinstance(step.instruction, Reduce))
        rank = RankProgram(replace(program, steps=steps), buckets, (0,))
        (timeline,) = walk([rank], self.hardware, self.setting)
        by_block, factors = _by_block(timeline), _factors(program)
        table = [[*by_block[block], sum(factors[block].values())] for block in self._blocks]
        columns = np.array(table).T * self._shares

        def local(name: str) -> float:
            planned = plan.parameters.get(self._twins[name])
            if planned is None:
                return self._sizes[name] / tp
            return math.prod(planned.stored.local_shape(planned.shape, 0))

        weights = np.array([sum(map(local, names)) for names in self._read], float)
        of_experts = np.array([sum(map(local, n & self._of_experts)) for n in self._read], float)
        kinds = {e.collective.kind for e in program.exchanges() if e.axis == "tp"}
        passed_on = self._passed_on * rows / (tp if "reduce_scatter" in kinds else 1)
        return Costs(*columns, weights, of_experts, passed_on)  # type: ignore[call-arg]


def _by_block(timeline: Timeline) -> dict[str, list[float]]:
    """Each block's seconds forward and backward, and its saved and scratch bytes."""
    found: dict[str, list[float]] = defaultdict(lambda: [0.0] * 4)
    held = 0
    for span in timeline.spans:
        phase, _, block = span.block.partition(" ")
        if phase in ("forward", "backward"):
            entry, is_forward = found[block], phase == "forward"
            entry[not is_forward] += span.end - span.start
            entry[2] += is_forward * (span.memory.activations - held)
            entry[3] = max(entry[3], span.fullest.activations - max(held, span.memory.activations))
        held = span.memory.activations
    return found


def _factors(program: Program) -> dict[str, dict[int, int]]:
    """For each block, the bytes of each slot that the product of a weight's gradient reads."""
    found: dict[str, dict[int, int]] = defaultdict(dict)
    sizes, block = dict[int, int](), ""
    for _, instruction, _ in program.steps:
        if isinstance(instruction, Compute):
            block, graph = instruction.block.partition(" ")[2], instruction.graph
            slots = zip((*instruction.reads, *instruction.writes), (*graph.inputs, *graph.outputs))
            sizes.update((slot, value.type.bytes) for slot, value in slots)
        elif isinstance(instruction, Accumulate) and instruction.left:
            factors = (*instruction.reads[::3], *instruction.reads[1::3])  # not the groups' ends
            found[block].update((s, sizes.get(s, instruction.left.bytes)) for s in factors)
    return found


def _twin(name: str, stand_ins: dict[str, str]) -> str:
    """The same parameter of the block that stands for its own."""
    parts = name.split(".")
    for length in range(1, len(parts)):
        if block := stand_ins.get(".".join(parts[:length])):
            return ".".join((block, *parts[length:]))
    return name


def _first_read(names: dict[Value, str], runs: list[list[Node]]) -> list[set[str]]:
    found, seen = [], set[str]()
    for run in runs:
        found.append({names[v] for node in run for v in node.inputs if v in names} - seen)
        seen |= found[-1]
    return found


def _passed_on(runs: list[list[Node]]) -> np.ndarray:
    made: dict[Value, int] = {}
    sizes = np.zeros(len(runs))
    for number, run in enumerate(runs):
        for value in {value for node in run for value in node.inputs if value in made}:
            sizes[number - 1] += value.type.bytes
        made.update((value, number) for node in run for value in node.outputs)
    return sizes


def _couples_rows(graph: Graph, rows: int) -> bool:
    try:
        keeping_rows_together(graph, rows, Mesh.of({}), (), 2)
    except RowsCoupledError:
        return True
    return False
