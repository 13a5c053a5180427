"""The plan, the Programs and the prediction of a run, with no process and no weights."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from meshwright.api import planning
from meshwright.api.dynamic_planning import check_dynamic_strategy
from meshwright.api.kernel_choice import kernel_of_this_machine
from meshwright.api.task import ForwardFunction, LossFunction, Task
from meshwright.errors import CaptureError, UnsupportedError
from meshwright.graph.capture import Captured
from meshwright.graph.precision import LOW_TYPES
from meshwright.ir.products import serves
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan, model_flops
from meshwright.predict.hardware import LOCAL, Hardware
from meshwright.predict.memory import Setting
from meshwright.predict.prediction import Prediction
from meshwright.predict.timeline import Rank, walk
from meshwright.program.program import Program
from meshwright.program.text import Traffic
from meshwright.state.buckets import Sharding
from meshwright.state.optimizer import states_per_weight
from meshwright.static.partition import Partitioner
from meshwright.strategy import Strategy


@dataclass(frozen=True, eq=False)
class Preview:
    """`ranks` has the first rank of each pipeline stage."""

    plan: Plan
    strategy: Strategy
    ranks: tuple[Rank, ...]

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
class Foresight:
    """One capture of a training step, from which any layout's Programs follow.

    Dynamic mode has no Programs. Those of static mode, not compiled, stand for it.
    """

    task: Task
    captured: Captured
    rows: int
    is_dynamic: bool = False

    @classmethod
    def of(cls, task: Task, example_batch: Any, is_dynamic: bool = False) -> "Foresight":
        call = planning.example_call(task, "train", example_batch)
        try:
            call, captured = planning.capture_example(task, call)
        except CaptureError as error:
            if not is_dynamic:
                raise
            raise UnsupportedError(
                "a prediction needs a graph, also in dynamic mode. Give this model a mesh of your "
                f"own choice, and train it. (For static mode: {error})"
            ) from error
        return cls(task, captured, call.batch.rows, is_dynamic)

    def as_run(self, strategy: Strategy) -> Strategy:
        return replace(strategy, compile=False) if self.is_dynamic else strategy

    def setting(self, hardware: Hardware) -> Setting:
        strategy = self.as_run(self.task.strategy)
        clips = strategy.clip_grad_norm is not None or strategy.precision == "fp16"
        states = states_per_weight(self.task.optimizer)
        low = LOW_TYPES.get(strategy.precision)
        is_this_cpu = (hardware.name, hardware.device) == (LOCAL, "cpu")
        widens = is_this_cpu and low is not None and serves(kernel_of_this_machine(low), low)
        return Setting(strategy.compile, clips, states, hardware.device, widens)

    def preview(self, mesh: Mesh, strategy: Strategy, known: Plan | None = None) -> Preview:
        sharding = Sharding(strategy.sharding_stage, strategy.sharding_degree)
        check_layout(mesh, strategy, self.is_dynamic)
        task = copy.copy(self.task)
        task.strategy, task.cuts_blocks = self.as_run(strategy), not self.is_dynamic
        fixed = known.parameters if known else {}
        prepared = planning.arranged(task, mesh, self.captured, self.rows, fixed)
        plan = planning.plan_for(task, mesh, prepared.graph, known)
        partitioner = Partitioner(prepared.graph, plan, prepared.stages, task.strategy)
        meshes = {node.mesh for node in prepared.graph.nodes if node.mesh is not None}
        ranks = []
        for rank, peers in sorted({mesh.ranks[0]: mesh.ranks for mesh in meshes}.items()):
            buckets = planning.buckets_for(task, plan, sharding, rank)
            ranks.append(Rank(partitioner.program(buckets, rank), buckets, peers))
        return Preview(plan, strategy, tuple(ranks))

    def predict(self, preview: Preview, hardware: Hardware) -> Prediction:
        mesh, traces = preview.plan.mesh, walk(preview.ranks, hardware, self.setting(hardware))
        flops = model_flops(preview.plan)
        return Prediction(
            mesh.sizes, preview.strategy, hardware, len(mesh.ranks), tuple(traces), flops
        )


def check_layout(mesh: Mesh, strategy: Strategy, is_dynamic: bool) -> None:
    if is_dynamic:
        check_dynamic_strategy(strategy)
    sharding = Sharding(strategy.sharding_stage, strategy.sharding_degree)
    planning.check_strategy(strategy, mesh, sharding)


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
    task = Task(model, None, loss_fn, forward_fn, strategy or Strategy(), trains_all=True)
    return Foresight.of(task, example_batch).preview(mesh, task.strategy)
