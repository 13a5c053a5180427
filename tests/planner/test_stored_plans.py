"""Plans as text: old versions, damaged ones, and the cache."""

import json
from pathlib import Path

import pytest
import torch
from support.compare import sgd
from support.small import EAGER, Mlp, mse, start, vectors

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.planner import planning

VERSION_1 = (Path(__file__).parent.parent / "fixtures" / "plan-v1.json").read_text()
SIZES = {"pp": 2, "tp": 2}


def loss_with(plan, sizes=SIZES, **model_options):
    def script(mesh):
        model = Mlp(**model_options)
        run = mw.distribute(
            model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER, plan=plan
        )
        assert run.plan.parameters == plan.parameters
        return run(vectors()[0])

    return simulate(sizes, script)[0]


def test_a_version_1_plan_opens_and_runs():
    expected = mse(Mlp()(*vectors()[0]), vectors()[0])
    torch.testing.assert_close(loss_with(mw.Plan.from_json(VERSION_1)), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_reads_alike_after_an_editor_has_saved_it(encoding):
    text = (
        json.dumps(json.loads(VERSION_1), indent=2, sort_keys=True).replace("\n", "\r\n") + "\r\n"
    )
    expected = mw.Plan.from_json(VERSION_1)
    assert (
        mw.Plan.from_json(text.encode(encoding)) == mw.Plan.from_json(f"\ufeff{text}") == expected
    )


def test_choices_that_the_rules_do_not_admit_are_solved_again():
    data = json.loads(simulate(SIZES, lambda mesh: start(mesh).plan.to_json())[0])
    for layout in data["graph"]["layouts"]:
        layout["placements"] = ["replicate" if "partial" in p else p for p in layout["placements"]]
    expected = mse(Mlp()(*vectors()[0]), vectors()[0])
    torch.testing.assert_close(loss_with(mw.Plan.from_json(json.dumps(data))), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"parameters"', '"weights"', "lacks 'parameters'"),
        ('"meshwright plan"', '"other"', "its format is 'other'"),
        ("[[12, 6]]", "[[12, 5]]", "cannot cut along dimension 0"),
        ('"replicate"', '"copied"', "'copied' is not a placement"),
        ("}", "", "not a plan"),
    ],
)
def test_a_damaged_plan_is_refused(old, new, message):
    with pytest.raises(mw.InputError, match=message):
        mw.Plan.from_json(VERSION_1.replace(old, new))


def test_a_plan_for_another_mesh_or_model_is_refused():
    plan = mw.Plan.from_json(VERSION_1)
    with pytest.raises(mw.InputError, match="for the mesh pp=2,tp=2"):
        loss_with(plan, {"tp": 2})
    with pytest.raises(mw.InputError, match=r"another model.*blocks\.2"):
        loss_with(plan, blocks=3)


def test_the_cache_saves_the_solve_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    solves, solve = [], planning._Planner.plan
    monkeypatch.setattr(planning._Planner, "plan", lambda self: solves.append(1) or solve(self))

    def plan():
        return simulate({"tp": 2}, lambda mesh: start(mesh).plan)[1]

    first = plan()
    assert (plan(), len(solves)) == (first, 1)
    (entry,) = tmp_path.rglob("*.json")
    entry.write_text("{")
    assert (plan(), len(solves)) == (first, 2)
