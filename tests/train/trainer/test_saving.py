"""The trainer's folder: saves, resumes and refusals. Numbers name the field's failure cases."""

import errno
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from data.tokens.reference_order import random_documents, write_pair
from models.folders import write_config, write_weights
from train.in_process import checkpoints, configured, logged, on_rank, train, warned

from meshwright.checkpoint import writing
from meshwright.checkpoint.reading import Reader
from meshwright.data.tokens import files
from meshwright.errors import InputError
from meshwright.job.launcher import RankInfo
from meshwright.train import run_folder
from meshwright.train.events import Resumed, Stepped
from meshwright.train.launch.stopping import RunError
from meshwright.train.trainer import starting_model
from meshwright.train.trainer.loop import train_rank

FIXTURE = Path(__file__).parents[2] / "fixtures/run-v1"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_config(folder, num_hidden_layers=1)
    write_pair(folder / "tokens", random_documents(0, count=400))
    schedule = {"lr_schedule": "cosine", "warmup_steps": 3, "decay_steps": 10}
    return {"model": str(folder), "data": folder / "tokens", "held_out": 0, **schedule}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_resume_on_another_number_of_ranks_reads_the_same_samples(workers, base, tmp_path):
    keys = {**base, "batch_size": 8}
    train(**keys, steps=6, out=tmp_path / "unbroken")
    train(workers, **keys, steps=3, mesh={"dp": 4}, sharding_stage=1, out=tmp_path / "2")
    shutil.copytree(tmp_path / "2", tmp_path / "8")
    for ranks in 2, 8:
        out = tmp_path / str(ranks)
        assert Resumed(3, out / "checkpoint-3") in train(
            workers, **keys, steps=6, mesh={"dp": ranks}, out=out
        )
        assert logged(out) == pytest.approx(logged(tmp_path / "unbroken"), rel=1e-5)


def test_a_bf16_resume_has_the_same_rates_moments_and_steps(workers, base, tmp_path):
    keys = {**base, "precision": "bf16", "steps": 10, "save_every": 5}
    train(**keys, out=tmp_path / "unbroken")
    for size in 1, 2:
        out = shutil.copytree(tmp_path / "unbroken", tmp_path / str(size))
        shutil.rmtree(out / "checkpoint-10")
        train(workers, **keys, mesh={"tp": size}, out=out)
        assert logged(out, "lr") == logged(tmp_path / "unbroken", "lr")
    assert logged(tmp_path / "1") == logged(tmp_path / "unbroken")

    def load_and_save():
        import meshwright as mw
        from meshwright.train.tasks.registry import open_task
        from meshwright.train.trainer.build import build_run

        config = configured(**keys, mesh={"tp": 2})
        workload = open_task(config)
        run, _ = build_run(workload, config, workload.blank_batch(4), mw.init_mesh(tp=2), 2)
        run.load(tmp_path / "unbroken/checkpoint-5")
        run.save(tmp_path / "again")

    workers(2).run(load_and_save)
    saved, again = Reader(tmp_path / "unbroken/checkpoint-5"), Reader(tmp_path / "again")
    assert {type.dtype for type in saved.types.values()} == {torch.float32}
    assert any("exp_avg_sq" in name for name in saved.types)
    assert all(torch.equal(saved.whole(name), again.whole(name)) for name in saved.types)


def test_an_fp16_resume_keeps_its_loss_scale_and_its_place_in_the_schedule(base, tmp_path):
    keys = {**base, "precision": "fp16", "loss_scale": 2**22}
    train(**keys, steps=8, out=tmp_path / "a")
    for steps in 2, 8:
        train(**keys, steps=steps, out=tmp_path / "b")
    assert logged(tmp_path / "a", "skipped")[:2] == [True, True]
    assert logged(tmp_path / "a", "lr")[:3] == [0.001] * 3
    for key in "loss", "lr", "skipped":
        assert logged(tmp_path / "b", key) == logged(tmp_path / "a", key)


def test_steps_go_on_while_a_save_is_written_and_do_not_change_it(base, tmp_path, monkeypatch):
    train(**base, steps=3, out=tmp_path / "stopped")
    released, write, seen = threading.Event(), writing.CheckpointWrite._write, []

    def held_back(*arguments):
        released.wait(60)
        write(*arguments)

    def report(event):
        if isinstance(event, Stepped) and event.step == 5:
            seen.append(checkpoints(tmp_path / "out"))
            released.set()

    monkeypatch.setattr(writing.CheckpointWrite, "_write", held_back)
    config = configured(**base, steps=5, save_every=3, out=tmp_path / "out")
    train_rank(config, RankInfo(0, 1, 0, 1), report, print)
    assert (seen, checkpoints(tmp_path / "out")) == ([[]], [3, 5])
    late, expected = (Reader(tmp_path / name / "checkpoint-3") for name in ("out", "stopped"))
    assert all(torch.equal(late.whole(name), expected.whole(name)) for name in expected.types)


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(workers, base, tmp_path):
    keys = {**base, "steps": 6, "save_every": 2, "keep_checkpoints": 1, "mesh": {"dp": 2}}
    config = configured(**keys, out=tmp_path)

    def rank():
        from unittest import mock

        append = writing._append

        def filling_up(file, path, data):
            if path.parent.name == "checkpoint-4" and file.tell():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return append(file, path, data)

        with mock.patch.object(writing, "_append", filling_up):
            return on_rank(config)[-1]

    assert all("checkpoint-4: No space left" in str(error) for error in workers(2).run(rank))
    assert checkpoints(tmp_path) == [2] and not list((tmp_path / "checkpoint-4").iterdir())
    train(workers, **keys, out=tmp_path)
    assert logged(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-6"]


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(base, tmp_path, monkeypatch):
    from meshwright.train.trainer import optimizer

    monkeypatch.setattr(optimizer, "learning_rate", lambda _, k: 1e30 if k == 3 else 0.001)
    with pytest.raises(RunError, match="diverged at step 4"):
        train(**base, steps=6, save_every=1, keep_checkpoints=1, out=tmp_path)
    assert (checkpoints(tmp_path), logged(tmp_path, "step")) == ([2, 3], [1, 2, 3])
    monkeypatch.undo()
    events = train(**base, steps=4, resume_from=tmp_path / "checkpoint-2", out=tmp_path)
    assert "replaced-1" in warned(events) and checkpoints(tmp_path / "replaced-1") == [3]
    assert logged(tmp_path, "step") == [1, 2, 3, 4]


def test_a_bad_token_that_is_met_late_saves_the_steps_before_it(base, tmp_path, monkeypatch):
    tokens = np.arange(400) % 256
    tokens[200] = 999
    write_pair(tmp_path / "tokens", [tokens])
    monkeypatch.setattr(files.TokenFile, "spot_check", lambda *_: None)
    with pytest.raises(InputError, match="token id 999, at position 200"):
        train(**base | {"data": tmp_path / "tokens"}, batch_size=1, steps=24, out=tmp_path / "out")
    assert checkpoints(tmp_path / "out") == logged(tmp_path / "out", "step")[-1:] != []


def test_a_folder_of_another_run_or_job_is_left_as_it_is(base, tmp_path):
    out = tmp_path / "out"
    train(**base, steps=2, out=out)
    write_pair(tmp_path / "other", random_documents(1))
    before = contents(out)
    for change, message in (
        ({"adam_beta2": 0.5}, "its adam_beta2 is 0.999, and not 0.5"),
        ({"num_hidden_layers": 2}, "its model's num_hidden_layers is 1"),
        ({"data": tmp_path / "other"}, "its checksum of the training tokens"),
        ({"load_optimizer": False}, "begins a new run"),
    ):
        with pytest.raises(InputError, match=message):
            train(**base | change, out=out)
    with run_folder.locked(out), pytest.raises(InputError, match="another job"):
        train(**base, out=out)
    assert contents(out) == before

    assert "replaced-1" in warned(train(**base, steps=1, seed=5, out=out, overwrite=True))
    assert (checkpoints(out), checkpoints(out / "replaced-1")) == ([1], [2])
    assert (logged(out, "step"), logged(out / "replaced-1", "step")) == ([1], [1, 2])


def test_checkpoints_of_other_software_are_never_taken_for_leftovers(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(InputError, match="already holds a run"):
        run_folder.check_folder(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file is not a folder"):
        run_folder.check_folder(tmp_path / "file" / "run")


def test_runs_without_a_folder_each_get_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with run_folder.locked(None) as first, run_folder.locked(None) as second:
        assert first != second and first.parent == second.parent == Path("runs")


def test_more_steps_are_allowed_and_say_what_they_change(base, tmp_path):
    keys = {**base, "decay_steps": None, "out": tmp_path}
    train(**keys, steps=2)
    assert "has the learning-rate schedule of one of 4" in warned(train(**keys, steps=4))


def test_weights_alone_can_be_saved_and_begin_a_new_run(base, tmp_path):
    train(**base, steps=2, save_optimizer=False, out=tmp_path / "a")
    saved = tmp_path / "a/checkpoint-2"
    assert not any(name.startswith("optimizer") for name in Reader(saved).types)
    with pytest.raises(InputError, match="weights alone"):
        train(**base, steps=4, out=tmp_path / "a")
    keys = {**base, "resume_from": saved, "load_optimizer": False, "lr": 0, "out": tmp_path / "b"}
    for steps in 1, 2:
        train(**keys, steps=steps)
    assert logged(tmp_path / "b", "step") == [1, 2]
    name = "model.model.embed_tokens.weight"
    assert torch.equal(Reader(saved).whole(name), Reader(tmp_path / "b/checkpoint-2").whole(name))


def test_a_version_1_run_folder_goes_on(tmp_path, monkeypatch):
    """It has the checkpoint of step 2, and the metrics of steps 1 to 4."""
    out = shutil.copytree(FIXTURE, tmp_path / "run")
    monkeypatch.chdir(FIXTURE.parent)
    assert Resumed(2, out / "checkpoint-2") in train(file=out)
    assert logged(out) == pytest.approx(logged(FIXTURE), rel=1e-5)


def test_unchanged_starting_weights_are_not_read_again_for_their_checksum(tmp_path, monkeypatch):
    write_weights(tmp_path / "model")
    reads, checksum = [], starting_model.weights_checksum
    monkeypatch.setattr(
        starting_model, "weights_checksum", lambda at: reads.append(at) or checksum(at)
    )
    keys = {"model": str(tmp_path / "model"), "tokenizer": "bytes", "held_out": 0}
    for steps in 1, 2:
        train(**keys, steps=steps, out=tmp_path / "run")
    assert len(reads) == 1
