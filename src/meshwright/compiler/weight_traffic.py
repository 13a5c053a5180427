"""Adding to a Program the collectives of ZeRO and data parallelism, in `runtime.zero`'s order."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from itertools import chain, groupby

from meshwright.ir.node import Origin
from meshwright.layout.mesh import Mesh
from meshwright.program.program import (
    Accumulate,
    Gather,
    Instruction,
    Load,
    Reduce,
    Refresh,
    Release,
    Scatter,
    Step,
    Update,
)
from meshwright.runtime.buckets import Bucket
from meshwright.runtime.zero import ZeroSchedule, to_refresh


def with_weight_traffic(
    bodies: Sequence[Sequence[Step]],
    buckets: Sequence[Bucket],
    trained: frozenset[str],
    stage_meshes: Collection[Mesh | None],
    unsharded: bool = False,
) -> list[Step]:
    """Join the instructions of a rank's passes, with what a `ZeroSchedule` does between them."""
    number_of = {name: number for number, bucket in enumerate(buckets) for name in bucket.members}
    instruction = cache(partial(_instruction, buckets))
    bodies = [list(chain(*bodies))] if unsharded else bodies
    last_terms = [{n: at for at, n in _places(body, Accumulate, number_of)} for body in bodies]
    last_body = {number: index for index, terms in enumerate(last_terms) for number in terms}
    late = {n for n, b in enumerate(buckets) if b.mesh not in stage_meshes or n not in last_body}
    steps: list[Step] = []
    schedule = ZeroSchedule(
        buckets, lambda *action: steps.append(Step(None, instruction(*action))), unsharded, late
    )
    for number in map(number_of.__getitem__, trained):
        schedule.add_gradient(number)
    for index, body in enumerate(bodies):
        loads = [at for at in _places(body, Load, number_of) if buckets[at[1]].stage == 3]
        uses = [dict(run) for _, run in groupby(loads, lambda load: buckets[load[1]].label)]
        wanted = [list(dict.fromkeys(use.values())) for use in uses]
        starts = {
            min(use): (now, ahead) for use, now, ahead in zip(uses, wanted, [*wanted[1:], []])
        }
        last_use = {number: max(use) for use in uses for number in use.values()}
        ends = {max(use): now for use, now in zip(uses, wanted)}
        completed = {position: number for number, position in last_terms[index].items()}
        for position, step in enumerate(body):
            if position in starts:
                schedule.use(*starts[position])
            steps.append(step)
            if position in ends:
                done = (n for n in ends[position] if not unsharded or last_use[n] == position)
                schedule.release(done)
            if (number := completed.get(position, -1)) >= 0:
                schedule.gradients_ready(number, last_body[number] == index)
    schedule.finish()
    if trained:
        steps.append(Step(None, Update(parameters=trained)))
    shared = (number for number in to_refresh(buckets, trained) if buckets[number].stage)
    return steps + [Step(None, instruction("refresh", number)) for number in shared]


def _places(
    steps: Sequence[Step], kind: type[Load | Accumulate], number_of: Mapping[str, int]
) -> list[tuple[int, int]]:
    """The position of each instruction of a kind, with its parameter's bucket."""
    found = enumerate(step.instruction for step in steps)
    return [(at, number_of[each.parameter]) for at, each in found if isinstance(each, kind)]


def _instruction(buckets: Sequence[Bucket], action: str, number: int) -> Instruction:
    bucket = buckets[number]
    if action == "release":
        return Release(bucket=number)
    sums, compute = bucket.sum_type, bucket.types.compute
    kind, collective, dtype, phase = {
        "gather": (Gather, bucket.gather, compute, "weights"),
        "scatter": (Scatter, bucket.scatter, sums, "gradients"),
        "reduce": (Reduce, bucket.reduce, sums, "gradients"),
        "refresh": (Refresh, bucket.gather, compute, "update"),
    }[action]
    ranks = (exchange := collective()).to
    axis, origin = bucket.mesh.axes_across((ranks[0], ranks[-1])), Origin(bucket.label)
    return kind(
        bucket=number, collective=exchange, dtype=dtype, axis=axis, origin=origin, phase=phase
    )
