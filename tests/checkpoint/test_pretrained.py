"""`weights=`: safetensors straight into shards."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.compare import sgd
from support.small import EAGER, Mlp, mse, vectors
from support.zoo import tiny_config, tiny_model, token_batch
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.job.simulator import simulate


@pytest.mark.parametrize(
    ("architecture", "sizes", "mode"),
    [
        ("phi3", {"dp": 2, "tp": 2}, "static"),
        ("gpt_neox", {"pp": 2}, "static"),
        ("gpt2", {"tp": 4}, "dynamic"),
    ],
)
def test_a_meta_model_is_filled_from_what_transformers_saved(tmp_path, architecture, sizes, mode):
    saved, batch = tiny_model(architecture).bfloat16(), token_batch()
    # GPT-2's published weights are those of the base model, without its prefix.
    (saved.base_model if architecture == "gpt2" else saved).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    def script(mesh):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(tiny_config(architecture))
        options = {"strategy": mw.Strategy(compile=False, sharding_stage=3), "mode": mode}
        run = mw.distribute(model, sgd(model), batch, mesh, weights=tmp_path, **options)
        torch.testing.assert_close(run.full_state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(run(batch), expected(**batch).loss)

    simulate(sizes, script)


def rewrite(change):
    return lambda path: save_file(change(load_file(path)), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            rewrite(lambda t: {k: v for k, v in t.items() if k != "blocks.1.up.bias"}),
            r"no tensor for blocks\.1\.up\.bias",
        ),
        (
            rewrite(lambda t: {**t, "blocks.0.up.bias": torch.ones(3)}),
            r"blocks\.0\.up\.bias has the shape \[12\], and \[3\]",
        ),
        (lambda path: os.truncate(path, 500), "cannot read the weights"),
        (lambda path: path.unlink(), "holds no safetensors file"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, damage, message):
    save_file(Mlp(seed=1).state_dict(), tmp_path / "model.safetensors")
    damage(tmp_path / "model.safetensors")

    def script(mesh):
        model = Mlp()
        with pytest.raises(mw.InputError, match=message):
            mw.distribute(
                model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER, weights=tmp_path
            )
        torch.testing.assert_close(model.state_dict(), Mlp().state_dict(), rtol=0, atol=0)

    simulate({"tp": 2}, script)
