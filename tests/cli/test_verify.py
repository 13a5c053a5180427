"""`meshwright verify`."""

import json

import pytest
import torch
from cli.harness import TORCHRUN, run
from verification.faults import summing

from meshwright.cli.main import main
from meshwright.planner.plan import Plan
from meshwright.train.config_loader import load_run_config
from meshwright.train.resolving import resolved
from meshwright.train.tools.planning import plan_of
from meshwright.verification.request import VerifyRequest
from meshwright.verification.shrinking import shrunk

SMALL = ("--steps", 2, "--batch-size", 4, "--seq-len", 16)


@pytest.fixture
def here(monkeypatch, capfd):
    """The command, with its one simulating process being this one."""

    def in_this_process(task, config, place, report, simulate):
        assert simulate
        return task(place, report, report)

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["verify", *map(str, arguments)])
        return (stop.value.code, *capfd.readouterr())

    monkeypatch.setattr("meshwright.cli.verify.run_on_ranks", in_this_process)
    return command


@pytest.mark.parametrize(
    "options", [("--no-compile",), pytest.param((), marks=pytest.mark.slow, id="compiled")]
)
def test_four_runs_on_real_processes(tiny_folder, tmp_path, options):
    layout = ("--mesh", "tp=2", "--out", tmp_path, *options)
    result = run("verify", "--model", tiny_folder, *SMALL, *layout, "--json")
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["same"], answer["notes"]) == (0, True, [])
    assert {"one device", "manual", "dynamic", "static"} < answer["runs"].keys()
    assert json.loads((tmp_path / "report.json").read_text()) == answer
    assert "SAME" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_under_torchrun_it_joins_the_job(tiny_folder):
    options = ("--mode", "static", "--no-compile", "--json")
    result = run("verify", "--model", tiny_folder, *SMALL, *options, program=TORCHRUN)
    answer = json.loads(result.stdout)
    assert answer["same"] and answer["mesh"] == {"dp": 2} and "dynamic" not in answer["runs"]


def test_a_difference_has_the_exit_status_1(here, tiny_folder, monkeypatch):
    summing(monkeypatch, "model.norm.weight", lambda term, total: total / 2)
    options = ("--mesh", "dp=2", "--simulate", "--mode", "static")
    status, out, _ = here("--model", tiny_folder, *SMALL, *options)
    assert status == 1 and "half the reference, and dp is 2" in out


@pytest.mark.slow
def test_a_large_model_is_shrunk_and_the_report_says_so(here):
    options = ("--mesh", "pp=2,tp=2", "--micro-batches", 8, "--batch-size", 16, "--steps", 2)
    status, out, _ = here("--model", "qwen-7b", *options, "--simulate", "--json")
    notes = " ".join(json.loads(out)["notes"])
    assert status == 0 and list(json.loads(out)["runs"])[-2:] == ["dynamic", "static"]
    for part in "shrunk from 7,721,324,544", "micro_batches from 8 to 4", "as it is at full width":
        assert part in notes


@pytest.mark.parametrize(
    ("model", "layers"), [("llama2-70b", "num_hidden_layers"), ("dit-xl/2", "num_layers")]
)
@pytest.mark.slow
def test_a_shrunk_model_has_the_placements_of_the_full_one(model, layers):

    flags = {"model": model, "mesh": "dp=2,tp=8", "batch_size": 16}
    request = VerifyRequest.of(load_run_config(None, flags, ()))
    full = resolved(request.config, None).replace(**{layers: 2})
    small = shrunk(request.with_config("", mesh=full.parallel.mesh), torch.device("cpu"))
    wanted, found = (
        {name: list(map(str, own.stored.placements)) for name, own in plan.parameters.items()}
        for plan in (plan_of(full), Plan.from_json(small.plan))
    )
    assert found == wanted


def test_a_config_is_verified_for_its_first_steps_and_its_folder_is_left_alone(tmp_path):
    keys = {"model_name_or_path": "llama2-7b", "max_steps": 9000, "output_dir": "out"}
    (tmp_path / "c.json").write_text(json.dumps(keys | {"to_static": 1, "bf16": 1}))
    request = VerifyRequest.of(load_run_config(tmp_path / "c.json", {}, ()))
    assert (request.steps, request.config.training.steps, request.out) == (10, 9000, None)
    assert list(request.runs) == ["manual", "dynamic", "static"]
    assert "save_every" in request.config.no_effect
    assert VerifyRequest.of(load_run_config(tmp_path / "c.json", {}, ["max_steps=60"])).steps == 60


def test_bad_input_is_named(here, tiny_folder):
    for options, message in (
        (("--runs", "static,eager"), 'no run "eager"'),
        (("--simulate", "--runs", "manual"), "needs real processes"),
        (("--out", tiny_folder / "config.json"), "is not a folder"),
        (("--data", tiny_folder / "missing.txt"), "missing.txt"),
    ):
        status, _, err = here("--model", tiny_folder, *options)
        assert status == 2 and message in err
