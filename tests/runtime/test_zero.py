"""The one schedule of ZeRO's traffic, which both modes follow."""

import pytest
import torch

from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import SUMMED, Layout
from meshwright.planner.decisions import ParameterPlan
from meshwright.runtime.buckets import ParameterTypes, Sharding, make_buckets
from meshwright.runtime.zero import ZeroSchedule


def actions_of_a_step(sharding, micro_batches=1, unsharded=False):
    """Two blocks on four ranks, forwards and backwards."""
    mesh, actions = Mesh.of({"dp": 4}), []
    plan = ParameterPlan((64,), Layout.replicated(mesh), Layout(mesh, (SUMMED,)))
    types = dict.fromkeys(["a.w", "b.w"], ParameterTypes(torch.float32, torch.float32, True))
    buckets = make_buckets(dict.fromkeys(types, plan), types, ["a", "b"], sharding, 0)
    schedule = ZeroSchedule(buckets, lambda kind, n: actions.append(f"{kind} {n}"), unsharded)
    for micro in range(micro_batches):
        if sharding.stage == 3:
            schedule.use([0], [1])
            schedule.use([1], [])
        for number in 1, 0:
            schedule.add_gradient(number)
            schedule.gradients_ready(number, micro == micro_batches - 1)
    schedule.finish()
    return ", ".join(actions)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((Sharding(0), 2), "reduce 1, reduce 0"),
        ((Sharding(1), 2), "scatter 1, scatter 0"),
        ((Sharding(2), 2), "scatter 1, scatter 0, scatter 1, scatter 0"),
        ((Sharding(3), 2, True), "gather 0, gather 1, scatter 1, scatter 0"),
        (
            (Sharding(3, degree=2),),
            "gather 0, gather 1, release 0, scatter 1, scatter 0, reduce 1, reduce 0",
        ),
    ],
)
def test_each_stage_sends_no_more_often_than_it_must(arguments, expected):
    assert actions_of_a_step(*arguments) == expected
