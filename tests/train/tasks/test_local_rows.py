"""Each rank of `train` reads its own rows, and the run is the one that whole batches give."""

from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from data.tokens.reference_order import random_documents, write_pair
from models.folders import write_config
from support.diffusion import TINY
from train.in_process import configured

from meshwright.data.features import Features
from meshwright.data.samples import Sampler
from meshwright.data.tokens.sample_order import TokenSamples
from meshwright.errors import DriftError, InputError
from meshwright.job.simulator import simulate
from meshwright.train.run_folder import complete_checkpoints
from meshwright.train.tasks.base import HeldOut
from meshwright.train.tasks.local_rows import LocalRows
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer.checkpoints import Checkpointer
from meshwright.train.trainer.evaluation import held_out_loss
from meshwright.train.trainer.startup import prepare_run

pytestmark = pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder, random, dit = tmp_path_factory.mktemp("rows"), np.random.RandomState(0), TINY["DiT"]
    write_config(folder / "llama")
    (folder / "text.txt").write_text("".join(map(chr, random.randint(97, 123, 2000))))
    for name, seed in ("a", 0), ("b", 1):
        write_pair(folder / name, random_documents(seed))
    (folder / "dit.json").write_text(dit.to_json())
    for number in range(20):
        latent = random.randn(1, *dit.sample_shape).astype(np.float32)
        for kind, array in ("features", latent), ("labels", np.array([number % 3])):
            (at := folder / f"imagenet{dit.sample_shape[1]}_{kind}").mkdir(exist_ok=True)
            np.save(at / f"{number}.npy", array)
    llama = {"model": str(folder / "llama"), "split": "8,2,0", "eval_tokens": 48}
    return {
        "text": llama | {"data": folder / "text.txt"},
        "tokens": llama | {"data": folder / "a"},
        "blend": llama | {"data": f"0.7 {folder / 'a'} 0.3 {folder / 'b'}"},
        "features": {"model": str(folder / "dit.json"), "data": folder, "split": "17,3,0"},
    }


@pytest.mark.parametrize("kind", ["text", "tokens", "blend", "features"])
def test_the_ranks_rows_make_up_the_batch_and_no_others_are_read(kinds, kind, monkeypatch):
    task = open_task(configured(**kinds[kind], batch_size=6))
    whole, read = task.read_data(), []
    expected = whole.batch(2), whole.validation.read(slice(0, 3))
    for owner, name in (Sampler, "batch"), (TokenSamples, "__getitem__"), (Features, "read"):
        original = getattr(owner, name)

        def counting(*given, original=original):
            rows = original(*given)
            read.append(len(rows["labels"] if isinstance(rows, dict) else rows))
            return rows

        monkeypatch.setattr(owner, name, counting)

    def script(mesh):
        data = task.read_data(LocalRows(mesh.grid, mesh.rank))
        read.clear()
        batch, count = data.batch(2), sum(read)
        return batch, data.validation.read(slice(0, 3)), count

    by_rank = simulate({"dp": 2, "ep": 2}, script)
    assert [count for *_, count in by_rank] == [2, 1, 2, 1]
    for position, batch in enumerate(expected):
        for name, rows in batch.items():
            assert torch.equal(torch.cat([own[position][name].local for own in by_rank]), rows)


@pytest.mark.parametrize(
    ("kind", "sizes", "keys"),
    [
        ("tokens", {"pp": 2, "dp": 2}, {"micro_batches": 2, "batch_size": 6}),
        ("text", {"dp": 3}, {"micro_batches": 2, "mode": "dynamic"}),
        ("blend", {"dp": 2, "cp": 2}, {"eval_batch_size": 2}),
        ("features", {"dp": 2}, {}),
    ],
)
def test_own_rows_give_the_same_losses_with_no_more_exchanges(kinds, tmp_path, kind, sizes, keys):
    config = configured(**kinds[kind], **keys, mesh=sizes, out=tmp_path)

    def script(mesh):
        with ExitStack() as stack:
            opened = prepare_run(config, mesh, 1, lambda event: None, stack)
        run, transport, calls = opened.run, mesh.transport, Counter()
        for name in ("start", "start_largest", "all_gather_object"):
            original = getattr(transport, name)

            def counting(*given, name=name, original=original, **options):
                calls[name] += 1
                return original(*given, **options)

            setattr(transport, name, counting)
        found, rows = [], config.evaluation.eval_batch_size or config.training.batch_size
        run.save(tmp_path / "start")
        for data in opened.data, opened.task.read_data():
            run.load(tmp_path / "start")
            held_out = held_out_loss(run, transport, data.validation, rows, lambda: None)["loss"]
            first = run.train()(data.batch(1)).item()
            calls.clear()
            found.append((held_out, first, run(data.batch(2)).item(), dict(calls)))
        return found

    for own, whole in simulate(sizes, script):
        assert own == whole


def test_a_bad_held_out_sample_of_one_rank_is_raised_on_all(kinds, tmp_path):
    config = configured(**kinds["tokens"], mesh={"dp": 2}, out=tmp_path)

    def script(mesh):
        with ExitStack() as stack:
            opened = prepare_run(config, mesh, 1, lambda event: None, stack)

        def read(at):
            if at.start == 3:
                raise InputError("sample 3 is damaged")
            return opened.data.validation.samples(slice(0, 1))

        samples = HeldOut(6, read, opened.data.validation.own)
        with pytest.raises(InputError, match="sample 3 is damaged"):
            held_out_loss(opened.run, mesh.transport, samples, 2, lambda: None)

    simulate({"dp": 2}, script)


def test_the_trainers_save_is_whole_when_it_reports_a_drift(kinds, tmp_path):
    config = configured(**kinds["tokens"], mesh={"dp": 2}, out=tmp_path)

    def script(mesh):
        with ExitStack() as stack:
            run = prepare_run(config, mesh, 1, lambda event: None, stack).run
        run._updater.store.share("model.norm.weight")[0] += mesh.rank
        with pytest.raises(DriftError, match=r"model\.norm\.weight on rank 1"):
            Checkpointer(run, config, tmp_path, mesh.transport, 0).begin(1)
        assert list(complete_checkpoints(tmp_path)) == [1]

    simulate({"dp": 2}, script)
