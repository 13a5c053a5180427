import errno
import io
import math
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.compare import adamw, assert_tensors_match, sgd
from support.small import Mlp, OwnStep, mse, start, vectors
from support.zoo import tiny_model, token_batch
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.checkpoint import export
from meshwright.checkpoint.boxes import boxes_of
from meshwright.job.simulator import simulate
from meshwright.layout import cuts, pieces

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "checkpoint-v1"


def test_boxes_hold_each_element_of_a_share_at_its_global_place():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))]
        whole = torch.arange(math.prod(shape)).view(shape)
        picks = (sorted(rng.sample(range(size), rng.randint(1, size))) for size in shape)
        region = tuple(cuts.merged((i, i + 1) for i in picked) for picked in picks)
        local = pieces.take(whole, region).flatten()
        start, stop = sorted(rng.sample(range(len(local) + 1), 2))
        boxes = boxes_of(local[start:stop], region, start)
        assert sum(box.data.numel() for box in boxes) == stop - start
        for corner, data in boxes:
            assert torch.equal(
                whole[tuple(slice(c, c + n) for c, n in zip(corner, data.shape))], data
            )


def fused_with_dropout(mesh, mode="static", **options):
    model = tiny_model("phi3", resid_pdrop=0.1, tie_word_embeddings=True)
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=8)
    strategy = mw.Strategy(compile=False, **options)
    return mw.distribute(
        model, optimizer, token_batch(), mesh, strategy=strategy, mode=mode
    ), scheduler


def two_steps(run, scheduler):
    losses = []
    for _ in range(2):
        losses.append(run(token_batch(seed=run.steps)).item())
        scheduler.step()
    return losses, run.full_state_dict()


SAVED_ON = {"pp": 2, "dp": 2, "tp": 2}, {"sharding_stage": 1}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")

    def script(mesh):
        run, scheduler = fused_with_dropout(mesh, **SAVED_ON[1])
        run.save(folder)  # before the first step, and then replaced
        saved = two_steps(run, scheduler)[1]
        run.save(folder, {"scheduler": scheduler})
        return saved, *two_steps(run, scheduler)

    return folder, *simulate(SAVED_ON[0], script)[0]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        SAVED_ON,
        ({"dp": 1}, {}),
        ({"dp": 3}, {"sharding_stage": 3}),
        ({"tp": 2}, {"mode": "dynamic"}),
    ],
)
def test_a_run_goes_on_from_a_checkpoint_of_any_layout(unbroken, sizes, options):
    folder, _, losses, weights = unbroken

    def script(mesh):
        run, scheduler = fused_with_dropout(mesh, **options)
        run.load(folder, {"scheduler": scheduler})
        return two_steps(run, scheduler)

    tolerance = 0 if (sizes, options) == SAVED_ON else 1e-5
    for found_losses, found_weights in simulate(sizes, script):
        torch.testing.assert_close(found_losses, losses, rtol=tolerance, atol=0)
        assert_tensors_match(found_weights, weights, tolerance)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_loader_reads_the_tensors(unbroken):
    folder, saved, *_ = unbroken
    names = [name for name, _ in tiny_model("phi3", tie_word_embeddings=True).named_parameters()]
    found = {name: torch.empty_like(saved[name]) for name in names}
    dcp.load({"model": found}, checkpoint_id=folder, no_dist=True)
    torch.testing.assert_close(found, {name: saved[name] for name in names}, rtol=0, atol=0)
    assert len(list(folder.glob("*.distcp"))) == 8  # the first save's files are gone


@pytest.mark.filterwarnings("ignore:.*whole tensors")
@pytest.mark.parametrize(
    "make_optimizer",
    [sgd, lambda m: torch.optim.Adafactor(m.parameters()), lambda m: OwnStep(m.parameters())],
)
def test_other_optimizers_resume_on_real_processes(workers, tmp_path, make_optimizer):
    def script():
        run = start(mw.init_mesh(tp=2), make_optimizer)
        run(vectors()[0])
        run.save(tmp_path)
        resumed = start(mw.init_mesh(pp=2), make_optimizer)
        resumed.load(tmp_path)
        for batch in vectors():
            torch.testing.assert_close(resumed(batch), run(batch))
        assert_tensors_match(resumed.full_state_dict(), run.full_state_dict())

    workers(2).run(script)


def test_a_version_1_checkpoint_opens():
    model = Mlp()
    optimizer = adamw(model)
    for batch in vectors():  # the fixture was saved after the first two, on dp=2,tp=2 with ZeRO
        optimizer.zero_grad()
        mse(model(*batch), batch).backward()
        optimizer.step()

    def script(mesh):
        run = start(mesh, adamw)
        run.load(VERSION_1)
        run(vectors()[2])
        assert run.steps == 3
        assert_tensors_match(run.full_state_dict(), model.state_dict())

    simulate({"pp": 2}, script)


def data_file(folder):
    return sorted(folder.glob("*.distcp"))[-1]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_index(old, new):
    def edit(folder):
        path = folder / "checkpoint.json"
        path.write_text(path.read_text().replace(old, new, 1))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip_a_bit(data_file(folder)), "damaged.*has been changed"),
        (lambda folder: os.truncate(data_file(folder), 100), "damaged.*cut short"),
        (lambda folder: data_file(folder).unlink(), "damaged.*No such file"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "no whole checkpoint"),
        (edit_index('"corner": [0, 0]', '"corner": [1, 0]'), "damaged.*checksum"),
        (edit_index('"version": 1', '"version": 3'), "version 3.*Upgrade"),
    ],
)
def test_damage_is_found_on_every_rank_before_anything_changes(tmp_path, damage, message):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    damage(folder)

    def script(mesh):
        run = start(mesh, adamw)
        with pytest.raises(mw.InputError, match=message):
            run.load(folder)
        torch.testing.assert_close(run.full_state_dict(), Mlp().state_dict(), rtol=0, atol=0)

    simulate({"tp": 2}, script)


def test_a_checkpoint_of_another_run_is_refused():
    def script(mesh):
        model = Mlp(blocks=3)
        deeper = mw.distribute(model, adamw(model), vectors()[0], mesh, loss_fn=mse)
        for run, extra, message in (
            (deeper, None, r"another model.*blocks\.2"),
            (start(mesh, sgd), None, r"another optimizer \(AdamW\)"),
            (start(mesh, adamw), {"loader": Mlp()}, 'no extra state "loader"'),
        ):
            with pytest.raises(mw.InputError, match=message):
                run.load(VERSION_1, extra)

    simulate({"dp": 1}, script)


def test_a_save_that_fails_leaves_the_old_checkpoint_and_the_run(tmp_path, monkeypatch):
    class Unsafe:
        def state_dict(self):
            return {"file": io.BytesIO()}

        load_state_dict = None

    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    flushes = []

    def fills_up(descriptor):
        flushes.append(descriptor)
        if len(flushes) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    def script(mesh):
        run = start(mesh, adamw)
        for extra, message in ((None, "No space left"), ({"x": Unsafe()}, "cannot be saved")):
            with pytest.raises(mw.InputError, match=message):
                run.save(folder, extra)
        return run(vectors()[0])

    monkeypatch.setattr(os, "fsync", fills_up)
    assert simulate({"dp": 2}, script)[0].isfinite()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_loading_runs_no_code_from_the_files(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / ".metadata").write_bytes(pickle.dumps(Marker()))
    simulate({"dp": 1}, lambda mesh: start(mesh, adamw).load(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("architecture", "file_bytes"), [("llama", 100_000), ("gpt_neox", 1 << 30), ("gpt2", 1 << 30)]
)
def test_an_export_gives_the_same_logits_in_transformers(
    tmp_path, monkeypatch, architecture, file_bytes
):
    monkeypatch.setattr(export, "FILE_BYTES", file_bytes)
    batch = token_batch()

    def script(mesh):
        model = tiny_model(architecture)
        run = mw.distribute(model, sgd(model), batch, mesh, strategy=mw.Strategy(compile=False))
        run(batch)
        run.export(tmp_path)
        with pytest.raises(mw.InputError, match="exists already"):
            run.export(tmp_path)
        return run.predict()(batch).logits

    logits = simulate({"pp": 2, "tp": 2}, script)[0]
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (architecture == "llama")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, logits
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_have_diverged_do_not_replace_a_checkpoint(tmp_path, value):
    def script(mesh):
        model = Mlp()
        run = mw.distribute(
            model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=mw.Strategy(compile=False)
        )
        model.blocks[0].up.weight.data[0, 0] = -math.inf  # as in a mask
        run.save(tmp_path)
        saved = run.full_state_dict()
        model.blocks[1].up.weight.data[-1, -1] = value
        with pytest.raises(mw.InputError, match=r"blocks\.1\.up\.weight.* not finite"):
            run.save(tmp_path)
        run.load(tmp_path)
        torch.testing.assert_close(run.full_state_dict(), saved)

    simulate({"tp": 2}, script)


class Remembering(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        layers = {name: torch.nn.Linear(8, 8) for name in "ab"}
        self.layers = torch.nn.ModuleDict({name: layers[name] for name in names})
        self.register_buffer("centre", None)
        self.register_buffer("history", torch.zeros(1))

    def forward(self, x):
        y = self.layers["b"](self.layers["a"](x).tanh())
        mean = y.detach().mean(0)
        self.centre = mean if self.centre is None else (self.centre + mean) / 2
        self.history = torch.cat([self.history, mean[:1]])
        return (y - self.centre + self.history.sum()).square().mean()


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_late_buffers_and_another_order_of_parameters_are_resumed(tmp_path, mode):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))

    def script(mesh):
        def started(names):
            model, strategy = Remembering(names), mw.Strategy(compile=False, sharding_stage=1)
            return mw.distribute(model, adamw(model), x, mesh, strategy=strategy, mode=mode)

        run = started("ab")
        run.save(tmp_path / "start")
        first = [run(x) for _ in range(2)]
        run.save(tmp_path / "later")
        again = started("ba")
        again.load(tmp_path / "later")
        torch.testing.assert_close(*([each(x) for _ in range(2)] for each in (run, again)))
        run.load(tmp_path / "start")
        torch.testing.assert_close([run(x) for _ in range(2)], first)

    simulate({"dp": 2}, script)
