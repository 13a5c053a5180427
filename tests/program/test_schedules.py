import itertools

import pytest

from meshwright.errors import InputError
from meshwright.program import schedules
from meshwright.program.schedules import Action
from meshwright.strategy import Strategy

KINDS = [("gpipe", 1), ("1f1b", 1), ("1f1b", 2), ("interleaved", 1), ("interleaved", 3)]
KINDS += [("zero_bubble", 1), ("zero_bubble", 2), ("zbv", 2)]


@pytest.mark.parametrize(("schedule", "virtual"), KINDS)
def test_every_accepted_size_runs_each_task_once_and_in_order(schedule, virtual):
    for ranks, count in itertools.product((2, 3, 4), range(1, 10)):
        strategy = Strategy(schedule=schedule, virtual_stages=virtual, micro_batches=count)
        try:
            schedules.check_micro_batches(strategy, ranks)
        except InputError:
            continue
        stages = len(schedules.stage_owners(strategy, ranks))

        def needs(task, last=stages - 1):
            phase, stage, micro = task
            if phase == "forward":
                return [Action(phase, stage - 1, micro)] if stage else []
            if phase == "backward":
                return [
                    Action(phase, stage + 1, micro)
                    if stage < last
                    else Action("forward", last, micro)
                ]
            return [Action("backward", stage, micro)]

        lanes = schedules.lanes(strategy, stages)
        every = itertools.product(
            ("forward", "backward", "weight gradient"), range(stages), range(count)
        )
        assert sorted(itertools.chain(*lanes)) == sorted(every)
        assert len(schedules.timeline(lanes, needs)) == 3 * stages * count
