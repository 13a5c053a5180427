"""What a run would do on some mesh: its Plan, its Programs, its time and its memory.

This needs one capture of the model, and no processes or weights. `meshwright plan` shows it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from torch import nn

from meshwright.api import planning, schedule_choice
from meshwright.api.specification import ForwardFunction, LossFunction, Specification
from meshwright.backends.matmul import serves
from meshwright.backends.registry import backend_of
from meshwright.capture.precision import LOW_TYPES
from meshwright.capture.trie import Traces
from meshwright.errors import CaptureError, UnsupportedError
from meshwright.ir.graph import Graph
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan, model_flops
from meshwright.predict.calibration import with_usual_speeds
from meshwright.predict.hardware import LOCAL, Hardware
from meshwright.predict.memory import Setting, has_room
from meshwright.predict.prediction import Prediction
from meshwright.predict.sparsity import Sparsity
from meshwright.predict.timeline import RankProgram, walk
from meshwright.program.program import Program
from meshwright.program.traffic import Traffic
from meshwright.runtime.buckets import Sharding
from meshwright.runtime.optimizer_kinds import EXTRA_STATES, each_of, states_per_weight
from meshwright.strategy import Strategy


@dataclass(frozen=True, eq=False)
class Preview:
    """`ranks` has the first rank of each pipeline stage. For `unsharded`, see `has_room`."""

    plan: Plan
    strategy: Strategy
    ranks: tuple[RankProgram, ...]
    unsharded: bool = False

    @property
    def programs(self) -> list[Program]:
        return [rank.program for rank in self.ranks]

    def __str__(self) -> str:
        traffic = (f"Collectives of rank {p.rank}\n{Traffic.of(p)}" for p in self.programs)
        return "\n\n".join((str(self.plan), *traffic))

    def to_dict(self) -> dict[str, Any]:
        collectives = [
            {"rank": p.rank, **row} for p in self.programs for row in Traffic.of(p).rows()
        ]
        return {"placements": self.plan.placements(), "collectives": collectives}


@dataclass(frozen=True, eq=False)
class Predictor:
    """One capture of a training step, from which any layout's Programs follow.

    Dynamic mode has no Programs. Those of static mode, not compiled, stand for it.
    """

    spec: Specification
    captured: Graph
    rows: int
    is_dynamic: bool = False
    sparsity: Sparsity | None = None

    @classmethod
    def of(cls, spec: Specification, example_batch: Any, is_dynamic: bool = False) -> "Predictor":
        call = planning.example_call(spec, "train", example_batch)
        try:
            call, step = planning.trace_example(spec, call, Traces())
        except CaptureError as error:
            if not is_dynamic:
                raise
            raise UnsupportedError(
                "a prediction needs a graph, also in dynamic mode. Give this model a mesh of your "
                f"own choice, and train it. (For static mode: {error})"
            ) from error
        graph = step.captured.graph
        # Dynamic mode skips nothing, and a batch on the meta device has no numbers to go by.
        is_dense = is_dynamic or any(part.local.is_meta for part in call.batch.parts.values())
        sparsity = None if is_dense else Sparsity(graph, call.numbers_of)
        return cls(spec, graph, call.batch.rows, is_dynamic, sparsity)

    def as_run(self, strategy: Strategy) -> Strategy:
        return replace(strategy, compile=False) if self.is_dynamic else strategy

    def setting(self, hardware: Hardware) -> Setting:
        setting = setting_of(self.spec, self.as_run(self.spec.strategy), hardware)
        # A CUDA graph replays the same kernels for every batch.
        is_replayed = self.spec.strategy.cuda_graphs and hardware.device == "cuda"
        return setting if is_replayed else replace(setting, sparsity=self.sparsity)

    def scheduled(
        self, mesh: Mesh, strategy: Strategy, known: Plan | None, hardware: Hardware | None
    ) -> Strategy:
        """With the schedule "auto" replaced. With no `hardware`, it is the plainest that serves."""
        if strategy.schedule != "auto" or not planning.is_cut_by_cost(self.captured, mesh):
            return strategy
        choices = schedule_choice.options(strategy, mesh, self.is_dynamic, known)
        if hardware is None or self.is_dynamic:
            return choices[0]
        usual = with_usual_speeds(hardware)

        def predict(choice: Strategy) -> Prediction:
            """By shapes alone, as a run's ranks do, none of which may have the whole batch."""
            preview = self.preview(mesh, choice, known, usual)
            return replace(self, sparsity=None).predict(preview, usual)

        return schedule_choice.fastest(choices, self.captured, mesh, predict)

    def preview(
        self,
        mesh: Mesh,
        strategy: Strategy,
        known: Plan | None = None,
        hardware: Hardware | None = None,
        device: str = "cpu",
    ) -> Preview:
        """With no `hardware`, these are the Programs that take the least memory on `device`."""
        sharding = Sharding.of(strategy)
        check_layout(mesh, strategy, self.is_dynamic)
        strategy = self.scheduled(mesh, strategy, known, hardware)
        spec = self.spec.with_strategy(self.as_run(strategy), self.is_dynamic)
        fixed = known.parameters if known else {}
        prepared = planning.arranged(spec, mesh, self.captured, self.rows, fixed)
        unstaged = prepared.unstaged.get
        plan = planning.plan_for(spec, mesh, prepared.graph, known, unstaged(prepared.graph))
        plans = [
            planning.plan_for(spec, mesh, graph, plan, unstaged(graph)) for graph in prepared.passes
        ]
        device = hardware.device if hardware else device
        partitioner = planning.partitioner_for(spec, prepared, plans, device, hardware)
        meshes = {node.mesh for node in prepared.graph.nodes if node.mesh is not None}
        firsts = sorted({mesh.ranks[0]: mesh.ranks for mesh in meshes}.items())

        def ranks(unsharded: bool) -> Iterator[RankProgram]:
            for rank, peers in firsts:
                buckets = planning.buckets_for(spec, plan, sharding, rank)
                yield RankProgram(partitioner.program(buckets, rank, unsharded), buckets, peers)

        if hardware is not None and may_stay_unsharded(strategy, sharding, mesh):
            setting = self.setting(hardware)
            roomy = tuple(takewhile(lambda r: has_room(*r[:2], setting, hardware), ranks(True)))
            if len(roomy) == len(firsts):
                return Preview(plan, strategy, roomy, unsharded=True)
        return Preview(plan, strategy, tuple(ranks(False)))

    def predict(self, preview: Preview, hardware: Hardware) -> Prediction:
        mesh, timelines = preview.plan.mesh, walk(preview.ranks, hardware, self.setting(hardware))
        flops = model_flops(preview.plan)
        return Prediction(
            mesh.sizes, preview.strategy, hardware, len(mesh.ranks), tuple(timelines), flops
        )


def setting_of(spec: Specification, strategy: Strategy, hardware: Hardware) -> Setting:
    clips = strategy.clip_grad_norm is not None or strategy.precision == "fp16"
    states = states_per_weight(spec.optimizer)
    of_hooks = max((getattr(each, EXTRA_STATES, 0) for each in each_of(spec.optimizer)), default=0)
    offloaded = (states - of_hooks) * strategy.offload_optimizer
    low = LOW_TYPES.get(strategy.precision)
    is_this_cpu = (hardware.name, hardware.device) == (LOCAL, "cpu")
    widens = is_this_cpu and low is not None and serves(backend_of("cpu").matmul_kernel(low), low)
    return Setting(strategy.compile, clips, states, hardware.device, widens, offloaded)


def may_stay_unsharded(strategy: Strategy, sharding: Sharding, mesh: Mesh) -> bool:
    """A pipeline needs many micro-batches, and ZeRO-2 and 3 would exchange a stage for each."""
    return sharding.stage > 1 and strategy.micro_batches > 1 and mesh.sizes.get("pp", 1) > 1


def check_layout(mesh: Mesh, strategy: Strategy, is_dynamic: bool) -> None:
    planning.check_strategy(strategy, mesh, Sharding.of(strategy), is_dynamic)


def preview(
    model: nn.Module,
    example_batch: Any,
    mesh: Mesh,
    *,
    loss_fn: LossFunction | None = None,
    forward_fn: ForwardFunction | None = None,
    strategy: Strategy | None = None,
) -> Preview:
    """What `distribute` would do. The model may be on the meta device, and is left as it is."""
    spec = Specification(model, None, loss_fn, forward_fn, strategy or Strategy(), trains_all=True)
    return Predictor.of(spec, example_batch).preview(mesh, spec.strategy)
