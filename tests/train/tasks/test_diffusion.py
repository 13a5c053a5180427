"""Diffusion as a task of the trainer: the average, previews, export, and sampling."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support.compare import assert_tensors_match
from support.diffusion import TINY, tiny_dit
from train.in_process import configured, logged, on_rank, train

import meshwright as mw
from meshwright.checkpoint.index import read_index
from meshwright.cli.main import main
from meshwright.data.features import FeatureBatches, Features
from meshwright.errors import InputError
from meshwright.models.dit.build import load_weights
from meshwright.models.dit.images import to_images
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss
from meshwright.models.dit.sampling import sample
from meshwright.train.config_loader import load_evaluation_config, load_run_config
from meshwright.train.events import Evaluated
from meshwright.train.tools.export import export_run

CONFIG = TINY["DiT"]


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Images of three classes, their features, and a DiT with random weights."""
    folder, random = tmp_path_factory.mktemp("diffusion"), np.random.RandomState(0)
    for name in "ant", "bee", "cat":
        (folder / "images" / name).mkdir(parents=True)
        for number in range(6):
            pixels = random.randint(256, size=(12, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "images" / name / f"{number}.PNG")
    (folder / "dit").mkdir()
    (folder / "dit" / "config.json").write_text(CONFIG.to_json())
    save_file(tiny_dit().state_dict(), folder / "dit" / "model.safetensors")
    arguments = ("--model", folder / "dit", "--out", folder / "features")
    assert command("prepare", folder / "images", *arguments) == 0
    return folder


@pytest.fixture(scope="module")
def keys(folder):
    return {"model": str(folder / "dit"), "data": folder / "features", "adam_epsilon": 1e-6}


@pytest.fixture(scope="module")
def plain(folder):
    """Losses, weights and their average, from a loop of our own on one device."""
    model, losses = tiny_dit(), []
    batches = FeatureBatches(Features(folder / "features", CONFIG.sample_shape, 5), 4)
    tensors = [{k: torch.tensor(v) for k, v in batches.batch(s).items()} for s in range(1, 7)]
    average = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, eps=1e-6)
    torch.manual_seed(0)
    options = {"forward_fn": diffusion_forward, "loss_fn": diffusion_loss, "mode": "dynamic"}
    run = mw.distribute(model, optimizer, tensors[0], mw.init_mesh(), **options)
    for update, batch in enumerate(tensors, 1):
        losses.append(run(batch).item())
        kept = min(0.9999, (1 + update) / (10 + update))
        weights = run.full_state_dict()
        average = {n: kept * average[n] + (1 - kept) * weights[n] for n in weights}
    return losses, weights, average


@pytest.fixture(scope="module")
def trained(workers, keys, tmp_path_factory):
    """Three steps on one mesh, and three more on another, with previews between them."""
    out = tmp_path_factory.mktemp("run")
    shared = {**keys, "out": out, "preview_every": 2, "preview_steps": 3}
    train(workers, **shared, steps=3, mesh="dp=2", sharding_stage=3, micro_batches=2)
    train(workers, **shared, steps=6, mesh="tp=2", mode="dynamic")
    return out


def without_key_bias(weights):
    """Its gradient is zero but for rounding, which Adam takes for a direction."""
    kept = torch.arange(3 * CONFIG.width) // CONFIG.width != 1
    return {name: w[kept] if name.endswith("qkv.bias") else w for name, w in weights.items()}


def test_the_average_is_sharded_saved_resumed_and_exported(trained, plain, tmp_path):
    losses, weights, average = plain
    assert logged(trained) == pytest.approx(losses, rel=1e-5)
    assert export_run(trained, tmp_path) == (6, tmp_path / "ema")
    for place, wanted in (tmp_path, weights), (tmp_path / "ema", average):
        found = load_file(place / "model.safetensors")
        assert_tensors_match(without_key_bias(found), without_key_bias(wanted))
    saved = read_index(trained / "checkpoint-3").tensors
    averages = [entry for name, entry in saved.items() if name.endswith(".ema")]
    assert len({chunk.record.file for entry in averages for chunk in entry.chunks}) == 2


def test_a_preview_shows_the_average(trained, tmp_path):
    names = sorted(path.name for path in (trained / "previews").iterdir())
    assert names == ["step-2.png", "step-3.png", "step-4.png", "step-6.png"]
    classes = ",".join(str(index * 3 // 16) for index in range(16))
    arguments = ("sample", trained, "--classes", classes, "--steps", 3)
    assert command(*arguments, "--out", tmp_path / "ema.png") == 0
    assert command(*arguments, "--out", tmp_path / "plain.png", "--no-ema") == 0
    preview, average, weights = (
        np.asarray(Image.open(path), int)
        for path in (trained / "previews/step-6.png", tmp_path / "ema.png", tmp_path / "plain.png")
    )
    assert abs(preview - average).max() <= 1 < abs(preview - weights).max()


def test_a_run_a_checkpoint_and_an_export_give_the_same_samples(trained, tmp_path):
    export_run(trained, tmp_path / "export")
    model = load_weights(CONFIG, tmp_path / "export" / "ema")
    wanted = to_images(sample(model, [2, 0, 2, 0], steps=4, seed=5, guidance=1.5))
    for source in trained, trained / "checkpoint-6", tmp_path / "export":
        options = ("--classes", "cat,0", "--per-class", 2, "--steps", 4, "--guidance", 1.5)
        files = ("--out", tmp_path / "grid.png", "--npz", tmp_path / "arrays.npz")
        assert command("sample", source, *options, "--seed", 5, *files) == 0
        arrays = np.load(tmp_path / "arrays.npz")
        assert arrays["labels"].tolist() == [2, 0, 2, 0]
        assert (arrays["images"] == (wanted * 255).round().permute(0, 2, 3, 1).numpy()).all()


def test_a_checkpoint_of_weights_alone_keeps_the_average(keys, plain, tmp_path):
    train(**keys, steps=6, out=tmp_path / "run", save_optimizer=False)
    export_run(tmp_path / "run", tmp_path)
    found = load_file(tmp_path / "ema" / "model.safetensors")
    assert_tensors_match(without_key_bias(found), without_key_bias(plain[2]))


def test_an_average_that_is_no_longer_kept_is_not_exported(keys, trained, tmp_path, capsys):
    start = trained / "checkpoint-6"
    train(**keys, steps=7, out=tmp_path / "run", resume_from=start, use_ema=False)
    assert export_run(tmp_path / "run", tmp_path / "export") == (7, None)
    assert command("sample", tmp_path / "run", "--ema") == 2
    assert "no moving average" in capsys.readouterr().err


def test_the_held_out_loss_does_not_depend_on_the_batch_size(keys, tmp_path):
    events = train(**keys, steps=2, out=tmp_path, held_out=0.3, eval_tokens=0)
    last = [event for event in events if isinstance(event, Evaluated)][-1]
    assert (last.tokens, last.perplexity) == (5 * 16, None)
    config = configured(tmp_path, load_evaluation_config, eval_batch_size=3)
    assert on_rank(config)[-1].loss == pytest.approx(last.loss, rel=1e-6)


def test_images_go_through_a_vae_to_a_grid(folder, tmp_path):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2}
    blocks["up_block_types"] = ["UpDecoderBlock2D"] * 2
    vae = AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks)
    vae.save_pretrained(tmp_path / "vae")
    arguments = ("--vae", tmp_path / "vae", "--resolution", 8, "--out", tmp_path / "features")
    assert command("prepare", folder / "images", *arguments) == 0
    sizes = {"sample_size": 4, "num_hidden_layers": 1, "hidden_size": 24, "num_classes": 3}
    previews = {"preview_every": 1, "preview_steps": 2}
    run = {"data": tmp_path / "features", "out": tmp_path / "run", "steps": 1}
    train(model="DiT-S/2", **sizes, **previews, **run)
    assert (tmp_path / "run" / "previews" / "step-1.png").exists()
    files = ("--out", tmp_path / "grid.png", "--npz", tmp_path / "arrays.npz")
    assert command("sample", tmp_path / "run", "--steps", 2, *files) == 0
    assert np.load(tmp_path / "arrays.npz")["images"].shape == (3, 8, 8, 3)


def test_paddlemix_flags_are_keys(tmp_path):
    flags = {
        "config_file": "largedit-3b",
        "feature_path": "latents",
        "resolution": 256,
        "per_device_train_batch_size": 32,
        "max_steps": 7,
        "max_grad_norm": 2.0,
        "bf16": "True",
        "fp16_opt_level": "O2",
        "amp_master_grad": 1,
        "use_ema": "True",
        "tensor_parallel_degree": 4,
        "sharding_parallel_degree": 2,
        "sharding": "stage1",
        "dp_degree": 1,
        "enable_xformers_memory_efficient_attention": "True",
        "recompute": 1,
        "vae_name_or_path": "my/vae",
        "image_logging_steps": -1,
        "num_inference_steps": 50,
        "logging_dir": "board",
        "do_train": True,
    }
    (tmp_path / "run.json").write_text(json.dumps(flags))
    config = load_run_config(tmp_path / "run.json", {})
    assert (config.model.name, str(config.data.path), config.task_config.vae) == (
        "largedit-3b",
        "latents",
        "my/vae",
    )
    assert (config.optimizer.lr, config.optimizer.min_lr, config.optimizer.lr_schedule) == (
        1e-4,
        0,
        "cosine",
    )
    assert (
        config.optimizer.use_ema,
        config.task_config.preview_every,
        config.task_config.preview_steps,
    ) == (
        True,
        None,
        50,
    )
    assert (config.optimizer.no_decay, config.data.split, config.evaluation.do_eval) == (
        (),
        None,
        False,
    )
    assert (config.strategy.recompute, str(config.logging.tensorboard_dir)) == ("full", "board")
    assert set(config.no_effect) == {"dp_degree", "enable_xformers_memory_efficient_attention"}


def test_keys_of_the_other_task_are_named():
    assert set(load_run_config(None, {"model": "dit-s/2", "seq_len": 64}).no_effect) == {"seq_len"}
    assert set(load_run_config(None, {"model": "llama2-7b", "vae": "x"}).no_effect) == {"vae"}
    with pytest.raises(InputError, match="has no vocab_size"):
        load_run_config(None, {"model": "dit-s/2", "vocab_size": 9})
    with pytest.raises(InputError, match="patch_size is a key of DiT"):
        load_run_config(None, {"model": "llama2-7b", "patch_size": 2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patch_size": 3}, "patch_size is 3"),
        ({"data": None}, "Add --data"),
        ({"resolution": 256}, "resolution is 256"),
        ({"hidden_size": 30}, "hidden_size is 30"),
        ({"batch_size": 19}, "batch size is 19"),
        ({"num_layers": 3}, r"no tensor for blocks\.2"),
        ({"model": "dit-s/2", "pretrained": True}, "has no weights"),
    ],
)
def test_bad_input_is_named(keys, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(**keys | changes, out=tmp_path)


def test_the_commands_name_bad_input(folder, trained, tmp_path, capsys):
    for arguments, message in (
        (("sample", tmp_path), "holds no trained DiT"),
        (("sample", trained, "--classes", "dog"), 'no class "dog"'),
        (("sample", trained, "--classes", "5"), "label 5"),
        (("sample", trained, "--scheduler", "dim"), 'nearest is "ddim"'),
        (("prepare", folder / "images", "--out", tmp_path), "--resolution"),
        (("prepare", folder / "images", "--model", "dit-s/2", "--out", tmp_path), "--vae"),
        (("train", "--model", "llama2-7b", "--data", folder / "features"), "is no DiT"),
    ):
        assert command(*arguments) == 2
        assert message in capsys.readouterr().err
