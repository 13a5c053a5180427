"""Pipeline schedules: the order of each rank's work, and one timeline for all ranks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from meshwright._torch import pipeline_order
from meshwright.errors import DeadlockError, InputError
from meshwright.ir.node import Phase
from meshwright.strategy import Strategy

_TORCH_SCHEDULES = {
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
}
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


def stage_owners(strategy: Strategy, ranks: int) -> list[int]:
    """The pipeline rank of each stage."""
    return owners(strategy.schedule, strategy.virtual_stages, ranks)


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
        per_rank = strategy.virtual_stages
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
