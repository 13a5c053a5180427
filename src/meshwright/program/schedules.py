"""Pipeline schedules: the order of each rank's work, and one timeline for all ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from meshwright._torch import pipeline_order
from meshwright.errors import DeadlockError, InputError
from meshwright.ir.node import Phase
from meshwright.strategy import Schedule, Strategy

_TORCH_SCHEDULES = {
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
}
WORTH_TRYING: tuple[tuple[Schedule, int], ...] = (
    *(("1f1b", 1), ("zero_bubble", 1), ("interleaved", 2), ("zero_bubble", 2), ("zbv", 2)),
    ("interleaved", 4),
)
"""Schedules, each with its stages for each rank. The simpler ones come first."""
SPLITTING = ("zero_bubble", "zbv")
_PHASES: dict[str, tuple[Phase, ...]] = {
    "F": ("forward",),
    "B": ("backward", "weight gradient"),
    "I": ("backward",),
    "W": ("weight gradient",),
}


class Action(NamedTuple):
    """One stage's work in one phase, for one micro-batch or (with None) for the whole step."""

    phase: Phase
    stage: int
    micro: int | None


def splits_backward(strategy: Strategy) -> bool:
    """Whether weight gradients are put off, to fill the time in which a rank would be idle."""
    return strategy.schedule in SPLITTING


def is_plain(strategy: Strategy) -> bool:
    """Whether it is 1F1B with one stage on each rank, which "auto" is where nothing chooses."""
    return strategy.schedule in ("auto", "1f1b") and strategy.stages_per_rank == 1


def with_schedule(strategy: Strategy, schedule: Schedule, virtual_stages: int) -> Strategy:
    return replace(strategy, schedule=schedule, virtual_stages=virtual_stages)


def stage_owners(strategy: Strategy, ranks: int) -> list[int]:
    """The pipeline rank of each stage."""
    return owners(strategy.schedule, strategy.stages_per_rank, ranks)


def owners(schedule: str, virtual_stages: int, ranks: int) -> list[int]:
    if ranks == 1:
        return [0]
    if schedule == "zbv":
        return [*range(ranks), *reversed(range(ranks))]
    return list(range(ranks)) * virtual_stages


def takes(schedule: str, ranks: int, count: int) -> bool:
    """Interleaved schedules send the micro-batches through in rounds of equal size."""
    return schedule not in ("interleaved", "zero_bubble") or count % max(1, count // ranks) == 0


def check_micro_batches(strategy: Strategy, ranks: int) -> None:
    fits, count = partial(takes, strategy.schedule, ranks), strategy.micro_batches
    if ranks > 1 and not fits(count):
        lower = next(n for n in range(count, 0, -1) if fits(n))
        higher = next(n for n in range(count, 2 * count) if fits(n))
        raise InputError(
            f'the schedule "{strategy.schedule}" on {ranks} pipeline ranks cannot take {count} '
            f'micro-batches. Give micro_batches={lower} or {higher}, or schedule="1f1b".'
        )


def lanes(strategy: Strategy, stages: int) -> list[list[Action]]:
    """Lists of actions that run one after another. Every action is in one of them."""
    count = strategy.micro_batches
    if stages > 1 and strategy.schedule in _TORCH_SCHEDULES:
        per_rank = strategy.stages_per_rank
        name = _TORCH_SCHEDULES[strategy.schedule]
        actions = pipeline_order(name, stages // per_rank, per_rank, count)
    else:
        # Torch does not execute its lists for these two, and its list for 1F1B is wrong.
        ahead = [count if strategy.schedule == "gpipe" else stages - s for s in range(stages)]
        actions = [_alternating(stage, count, ahead[stage]) for stage in range(stages)]
    return [
        [Action(phase, stage, micro) for kind, stage, micro in lane for phase in _PHASES[kind]]
        for lane in actions
    ]


def _alternating(stage: int, count: int, ahead: int) -> list[tuple[str, int, int]]:
    """`ahead` forward passes, then a backward and a forward in turn."""
    actions = [("F", stage, micro) for micro in range(min(ahead, count))]
    for micro in range(count):
        actions.append(("B", stage, micro))
        if micro + ahead < count:
            actions.append(("F", stage, micro + ahead))
    return actions


def timeline(
    lanes: Sequence[Sequence[Action]], needs: Callable[[Action], Iterable[Action]]
) -> dict[Action, int]:
    """When each action begins, if each takes one tick and begins as soon as it can.

    Ranks that act in the order of this one timeline cannot wait for each other in a circle.
    """
    begins: dict[Action, int] = {}
    done = [0] * len(lanes)
    while any(position < len(lane) for position, lane in zip(done, lanes)):
        before = len(begins)
        for number, lane in enumerate(lanes):
            while done[number] < len(lane):
                action = lane[done[number]]
                earlier = [*needs(action), *lane[max(done[number] - 1, 0) : done[number]]]
                if not all(other in begins for other in earlier):
                    break
                begins[action] = max((begins[other] + 1 for other in earlier), default=0)
                done[number] += 1
        if len(begins) == before:
            stuck = [lane[position] for position, lane in zip(done, lanes) if position < len(lane)]
            raise DeadlockError(f"the schedule cannot go on past {stuck}.")
    return begins


def chain_needs(stages: int, action: Action) -> list[Action]:
    """What an action waits for, if each stage hands on to the next alone."""
    if action.phase == "forward":
        return [action._replace(stage=action.stage - 1)] if action.stage else []
    if action.phase == "weight gradient":
        return [action._replace(phase="backward")]
    is_last = action.stage == stages - 1
    return [
        action._replace(phase="forward") if is_last else action._replace(stage=action.stage + 1)
    ]


def step_length(strategy: Strategy, ranks: int) -> Callable[[Sequence[float]], float]:
    """How long a step takes, as a function of each stage's work for one micro-batch.

    A third of that is the forward pass, and another third the weights' gradients. Past a few
    rounds of micro-batches, each further one adds the work of the busiest rank.
    """
    owner, played = stage_owners(strategy, ranks), min(strategy.micro_batches, 4 * ranks)
    needs = partial(chain_needs, len(owner))
    ticks = timeline(lanes(replace(strategy, micro_batches=played), len(owner)), needs)
    numbers = {action: n for n, action in enumerate(sorted(ticks, key=ticks.__getitem__))}
    actions = [(a.stage, [numbers[other] for other in needs(a)]) for a in numbers]
    shares = {"forward": 1, "backward": 1, "weight gradient": 1}
    if not splits_backward(strategy):
        shares |= {"backward": 2, "weight gradient": 0}
    thirds = [shares[action.phase] / 3 for action in numbers]

    def length(work: Sequence[float]) -> float:
        clocks, loads, ends = [0.0] * ranks, [0.0] * ranks, list[float]()
        for (stage, earlier), share in zip(actions, thirds):
            start = max([clocks[owner[stage]], *(ends[number] for number in earlier)])
            ends.append(start + work[stage] * share)
            clocks[owner[stage]] = ends[-1]
        for stage, rank in enumerate(owner):
            loads[rank] += work[stage]
        return max(clocks) + (strategy.micro_batches - played) * max(loads)

    return length
