"""The plan and the collectives of a run, with no process started and no weight allocated."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from meshwright.api import planning
from meshwright.api.task import ForwardFunction, LossFunction, Task
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan
from meshwright.program.program import Program
from meshwright.program.text import Traffic
from meshwright.state.buckets import Sharding
from meshwright.static.partition import partition
from meshwright.strategy import Strategy


@dataclass(frozen=True)
class Preview:
    """`programs` has the Program of the first rank of each pipeline stage."""

    plan: Plan
    programs: tuple[Program, ...]

    def __str__(self) -> str:
        traffic = (f"Collectives of rank {p.rank}\n{Traffic.of(p)}" for p in self.programs)
        return "\n\n".join((str(self.plan), *traffic))

    def to_dict(self) -> dict[str, Any]:
        collectives = [
            {"rank": p.rank, **row} for p in self.programs for row in Traffic.of(p).rows()
        ]
        return {"placements": self.plan.placements(), "collectives": collectives}


def preview(
    model: nn.Module,
    example_batch: Any,
    mesh: Mesh,
    *,
    loss_fn: LossFunction | None = None,
    forward_fn: ForwardFunction | None = None,
    strategy: Strategy | None = None,
    plan: Plan | None = None,
) -> Preview:
    """What `distribute` would do. The model may be on the meta device, and is left as it is."""
    strategy = strategy or Strategy()
    sharding = Sharding(strategy.sharding_stage, strategy.sharding_degree)
    planning.check_strategy(strategy, mesh, sharding)
    task = Task(model, None, loss_fn, forward_fn, strategy, trains_all=True)
    call = planning.example_call(task, "train", example_batch)
    prepared = planning.prepare(task, mesh, call, plan.parameters if plan else {})
    plan = planning.plan_for(task, mesh, prepared.graph, plan)
    ranks = sorted({node.mesh.ranks[0] for node in prepared.graph.nodes if node.mesh is not None})
    programs = (
        partition(
            prepared.graph,
            plan,
            prepared.stages,
            planning.buckets_for(task, plan, sharding, rank),
            strategy,
            rank,
        )
        for rank in ranks
    )
    return Preview(plan, tuple(programs))
