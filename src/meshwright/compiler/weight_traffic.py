"""Adding to a Program the traffic of the weights and their gradients, bucket by bucket."""

from collections.abc import Collection, Sequence
from itertools import chain, groupby
from typing import Any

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


def with_weight_traffic(
    tasks: Sequence[Sequence[Step]],
    buckets: Sequence[Bucket],
    trained: frozenset[str],
    stage_meshes: Collection[Mesh | None],
    unsharded: bool = False,
) -> list[Step]:
    """The steps of all tasks, with each reduction begun as soon as its last term is in.

    Gradients are reduced once a step. From ZeRO stage 2 on they are scattered once a task, and at
    stage 3 each task gathers its weights. With `unsharded`, both happen once a step. A bucket that
    several stages hold is reduced at the end, where all of them are.
    """
    number_of = {name: number for number, bucket in enumerate(buckets) for name in bucket.members}
    scatters: dict[int, list[Instruction]] = {
        n: [_scatter(n, buckets)] for n, bucket in enumerate(buckets) if bucket.stage >= 2
    }
    gathers = {
        n: Gather(collective=bucket.gather(), **_fields(n, bucket, "weights", weights=True))
        for n, bucket in enumerate(buckets)
        if bucket.stage == 3
    }
    steps: list[Step] = []
    for task in [list(chain(*tasks))] if unsharded else tasks:
        task = _with_gathers(task, buckets, number_of, gathers, unsharded) if gathers else task
        steps += _after_last_terms(task, number_of, scatters) if scatters else task

    early: dict[int, list[Instruction]] = {}
    after_scatter: dict[int, Reduce] = {}
    late: list[Instruction] = []
    local = {
        number_of[s.instruction.parameter] for s in steps if isinstance(s.instruction, Accumulate)
    }
    active = sorted({number_of[name] for name in trained})
    active = [number for number in active if buckets[number].rank in buckets[number].mesh]
    for number in active:
        bucket = buckets[number]
        if bucket.stage and number not in local:
            late.append(_scatter(number, buckets))
        elif bucket.stage == 1:
            early[number] = [_scatter(number, buckets)]
        if len(bucket.copies) == 1:
            continue
        if bucket.mesh not in stage_meshes or number not in local:
            late.append(_reduce(number, bucket))
        elif bucket.stage:
            after_scatter[number] = _reduce(number, bucket)
        else:
            early[number] = [_reduce(number, bucket)]
    steps = _after_scatters(_after_last_terms(steps, number_of, early), buckets, after_scatter)
    if trained:
        late.append(Update(parameters=trained))
    for number in active:
        bucket = buckets[number]
        if bucket.stage in (1, 2):
            late.append(
                Refresh(collective=bucket.gather(), **_fields(number, bucket, "update", True))
            )
    return steps + [Step(None, instruction) for instruction in late]


def _fields(number: int, bucket: Bucket, phase: str, weights: bool = False) -> dict[str, Any]:
    dtype = bucket.types.compute if weights else bucket.types.master
    origin, axis = Origin(bucket.label), _axes(bucket, bucket.sharers)
    return {"bucket": number, "dtype": dtype, "axis": axis, "origin": origin, "phase": phase}


def _axes(bucket: Bucket, ranks: Sequence[int]) -> str:
    """A group is a grid, so its corners differ along each of its axes."""
    columns = zip(bucket.mesh.names, *map(bucket.mesh.coordinate, (ranks[0], ranks[-1])))
    return "+".join(name for name, first, last in columns if first != last)


def _scatter(number: int, buckets: Sequence[Bucket]) -> Scatter:
    bucket = buckets[number]
    return Scatter(collective=bucket.scatter(), **_fields(number, bucket, "gradients"))


def _reduce(number: int, bucket: Bucket) -> Reduce:
    fields = _fields(number, bucket, "gradients")
    fields["axis"] = _axes(bucket, bucket.copies)
    return Reduce(collective=bucket.reduce(), **fields)


def _after_last_terms(
    steps: Sequence[Step], number_of: dict[str, int], added: dict[int, list[Instruction]]
) -> list[Step]:
    waiting, found = dict(added), []
    for step in reversed(steps):
        if isinstance(step.instruction, Accumulate):
            following = waiting.pop(number_of[step.instruction.parameter], [])
            found += [Step(None, instruction) for instruction in reversed(following)]
        found.append(step)
    return found[::-1]


def _after_scatters(
    steps: Sequence[Step], buckets: Sequence[Bucket], reductions: dict[int, Reduce]
) -> list[Step]:
    """A shard is summed with its copies when its last scatter ends, as the next block's begins."""
    last = {s.instruction.bucket: s for s in steps if isinstance(s.instruction, Scatter)}
    found, waiting = [], list[int]()
    for step in steps:
        found.append(step)
        if isinstance(step.instruction, Scatter):
            number = step.instruction.bucket
            if waiting and buckets[waiting[0]].label != buckets[number].label:
                found += [Step(None, reductions[ended]) for ended in waiting]
                waiting = []
            if number in reductions and step is last[number]:
                waiting.append(number)
    return found + [Step(None, reductions[ended]) for ended in waiting]


def _with_gathers(
    steps: Sequence[Step],
    buckets: Sequence[Bucket],
    number_of: dict[str, int],
    gathers: dict[int, Gather],
    until_last_use: bool,
) -> Sequence[Step]:
    """ZeRO-3: fetch the next block's weights while this one computes, and then free this one's."""
    loads = [
        (position, number_of[step.instruction.parameter])
        for position, step in enumerate(steps)
        if isinstance(step.instruction, Load)
        and buckets[number_of[step.instruction.parameter]].stage == 3
    ]
    uses = [list(run) for _, run in groupby(loads, lambda load: buckets[load[1]].label)]
    before: dict[int, list[Instruction]] = {}
    after: dict[int, list[Instruction]] = {}
    wanted = [dict.fromkeys(number for _, number in use) for use in uses]
    present: set[int] = set()
    last_use = {number: index for index, numbers in enumerate(wanted) for number in numbers}
    for index, use in enumerate(uses):
        ahead = [number for numbers in wanted[index : index + 2] for number in numbers]
        for number in ahead:
            if number not in present:
                before.setdefault(use[0][0], []).append(gathers[number])
        present.update(ahead)
        done = [n for n in wanted[index] if not until_last_use or last_use[n] == index]
        after[use[-1][0]] = [Release(bucket=number) for number in done]
        present.difference_update(done)
    found = []
    for position, step in enumerate(steps):
        found += [Step(None, instruction) for instruction in before.get(position, ())]
        found += [step, *(Step(None, instruction) for instruction in after.get(position, ()))]
    return found
