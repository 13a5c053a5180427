"""Weights that transformers converts: into shards from the hub's layout, and back into it."""

import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.compare import sgd
from support.small import EAGER, Mlp, mse, vectors
from support.zoo import shrunk_model, token_batch
from train.in_process import configured
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.checkpoint import export, pretrained
from meshwright.checkpoint.lazy import TensorSource, trace
from meshwright.errors import CheckpointError, ShardLoadError
from meshwright.ir.call import TensorType
from meshwright.job.process_transport import ProcessTransport
from meshwright.job.simulator import simulate
from meshwright.layout import cuts, pieces
from meshwright.layout.placement import whole
from meshwright.models.causal_lm import load_model
from meshwright.models.source import find_model
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer.build import build_run


def tensors_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def sources_of(folder, model):
    types = {name: TensorType.of(tensor) for name, tensor in model.state_dict().items()}
    return pretrained.pretrained_sources(folder, model, types, {name: [name] for name in types})


def some_region(shape, rng):
    picks = (sorted(rng.sample(range(size), rng.randint(1, size))) for size in shape)
    return tuple(cuts.merged((i, i + 1) for i in picked) for picked in picks)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
        lambda a, b: torch.stack([a, b], -1).flatten(1),
        lambda a, b: torch.cat([a, b]).view(2, 3, 2, 4).transpose(1, 2).reshape(12, 4),
        lambda a, b: a.t().contiguous().view(8, 3).chunk(3)[2],
        lambda a, b: torch.cat([a, b], -1).split([3, 5], 1)[1][1::2].unbind()[1],
        lambda a, b: a.unflatten(0, (2, 3)).permute(2, 0, 1)[-1, None, :, 1:2].squeeze(),
        lambda a, b: a[2, 3],
        lambda a, b: torch.cat([a[:, [3, 0]] * 2 + b[:, :2], a.new_zeros(1, 2)]),
    ],
)
def test_any_part_of_a_traced_function_has_its_values(function):
    rng, stored = random.Random(0), dict(zip("ab", torch.arange(48.0).view(2, 6, 4)))
    types = {key: TensorType.of(tensor) for key, tensor in stored.items()}
    lazy = trace(lambda given: {"result": function(**given)}, types)["result"]
    expected = function(**stored)
    assert lazy.shape == expected.shape
    for region in (whole(lazy.shape), *(some_region(lazy.shape, rng) for _ in range(20))):
        found = lazy.read(TensorSource(lambda key, box: stored[key][box]), region)
        assert torch.equal(found, pieces.take(expected, region))


@pytest.mark.parametrize("function", [lambda a: a[0].zero_(), lambda a: a * a.sum().item()])
def test_what_cannot_be_traced_is_refused(function):
    with pytest.raises(NotImplementedError):
        trace(lambda given: {"a": function(given["a"])}, {"a": TensorType((2, 2), torch.float32)})


@pytest.mark.parametrize(
    "architecture",
    ["qwen2_moe", "qwen3_moe", "deepseek_v3", "olmoe", "phimoe", "jamba", "granitemoe", "gpt_neox"],
)
def test_tensors_are_those_of_from_pretrained_and_save_pretrained(tmp_path, architecture):
    saved, rng = shrunk_model(architecture), random.Random(0)
    saved.save_pretrained(tmp_path / "hub")
    model, state = on_meta(saved.config), saved.state_dict()
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    types = {name: TensorType.of(tensor) for name, tensor in state.items()}
    aliases = {name: [name] for name in types}
    sources = pretrained.pretrained_sources(tmp_path / "hub", model, types, aliases)
    for name, tensor in state.items():
        for region in (whole(tensor.shape), some_region(tensor.shape, rng)):
            assert torch.equal(sources[name](region), pieces.take(tensor, region)), name
    export.export(tmp_path / "ours", model, types, state.get, ProcessTransport(torch.device("cpu")))
    expected = tensors_in(tmp_path / "hub")
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """With more than ten experts, whose files sort otherwise as text than as numbers."""
    config, folder = shrunk_model("mixtral").config, tmp_path_factory.mktemp("mixtral")
    config.num_local_experts = 12
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder, max_shard_size="1MB")
    return folder, model


@pytest.mark.parametrize(
    ("sizes", "options", "mode"),
    [
        ({"ep": 2}, {}, "static"),
        ({"pp": 2, "tp": 2}, {}, "static"),
        ({"dp": 3}, {"sharding_stage": 3}, "dynamic"),
    ],
)
def test_a_rank_reads_its_own_experts_and_exports_the_hubs(
    mixtral, tmp_path, monkeypatch, sizes, options, mode
):
    (folder, expected), batch = mixtral, token_batch()
    loss, fetch, read = expected(**batch).loss, pretrained._Files._fetch, Counter()

    def counting(files, key, box):
        read[files] += (found := fetch(files, key, box)).numel()
        return found

    monkeypatch.setattr(pretrained._Files, "_fetch", counting)
    monkeypatch.setattr(export, "FILE_BYTES", 1 << 20)

    def script(mesh):
        model, strategy = on_meta(expected.config), mw.Strategy(compile=False, **options)
        run = mw.distribute(
            model, sgd(model), batch, mesh, weights=folder, strategy=strategy, mode=mode
        )
        torch.testing.assert_close(run.full_state_dict(), expected.state_dict(), rtol=0, atol=0)
        run.export(tmp_path)
        held = sum(handle.numel() for handle in run._updater.handles.values())
        torch.testing.assert_close(run(batch), loss)
        return held

    assert sorted(simulate(sizes, script)) == sorted(read.values())
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(folder), rtol=0, atol=0)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(again.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_train_never_holds_a_mixture_whole(mixtral, monkeypatch):
    config = configured(model=str(mixtral[0]), mesh={"dp": 2, "ep": 2}, sharding_stage=3)
    workload = open_task(config)
    monkeypatch.setattr(workload, "whole_model", lambda: pytest.fail("it fell back"))

    def script(mesh):
        run, _ = build_run(workload, config, workload.blank_batch(4), mesh, 1)
        return run.full_state_dict()

    found = simulate(config.parallel.mesh, script)[0]
    torch.testing.assert_close(found, mixtral[1].state_dict(), rtol=0, atol=0)


def test_files_with_the_names_in_memory_load_too(mixtral, tmp_path):
    state = mixtral[1].state_dict()
    save_file(state, tmp_path / "model.safetensors")
    for name, source in sources_of(tmp_path, on_meta(mixtral[1].config)).items():
        assert torch.equal(source(whole(state[name].shape)), state[name])


EXPERT = "model.layers.1.block_sparse_moe.experts.7"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}.w2.weight"), r"down_proj has the shape \[12, .*and \[11, "),
        (lambda t: t.pop(f"{EXPERT}.w1.weight"), r"layers\.1\..*gate_up_proj cannot be made of"),
        (
            lambda t: t.update({f"{EXPERT}.w3.weight": t[f"{EXPERT}.w3.weight"].to(torch.int8)}),
            r"experts\.7\.w3\.weight in .* has the type I8.*unquantized",
        ),
    ],
)
def test_a_wrong_expert_is_named(mixtral, tmp_path, damage, message):
    tensors = tensors_in(mixtral[0])
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message) as raised:
        sources_of(tmp_path, on_meta(mixtral[1].config))
    assert not isinstance(raised.value, ShardLoadError), "the whole model would load no better"


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.bool])
def test_integers_for_a_floating_parameter_are_refused_on_every_rank(tmp_path, dtype):
    state = Mlp().state_dict()
    state["blocks.1.up.weight"] = (state["blocks.1.up.weight"] * 127).to(dtype)
    save_file(state, tmp_path / "model.safetensors")

    def script(mesh):
        model = Mlp()
        with pytest.raises(CheckpointError, match=r"blocks\.1\.up\.weight .* quantized"):
            mw.distribute(
                model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER, weights=tmp_path
            )

    simulate({"dp": 2}, script)


def test_a_model_that_is_loaded_whole_refuses_integers_too(mixtral, tmp_path):
    tensors = tensors_in(mixtral[0])
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    mixtral[1].config.save_pretrained(tmp_path)
    with pytest.raises(mw.InputError, match=r"lm_head\.weight .* quantized"):
        load_model(find_model(str(tmp_path)))


def test_one_rank_of_a_host_asks_the_hub(tmp_path, monkeypatch):
    import huggingface_hub

    save_file(Mlp(seed=1).state_dict(), tmp_path / "model.safetensors")
    offline, hosts = [], iter("aaabb")

    def download(name, **_):
        offline.append(huggingface_hub.is_offline_mode())
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("meshwright.checkpoint.hub.socket.gethostname", lambda: next(hosts))

    def script(mesh):
        model = Mlp()
        run = mw.distribute(
            model, None, vectors()[0], mesh, loss_fn=mse, strategy=EAGER, weights="someone/mlp"
        )
        torch.testing.assert_close(run.full_state_dict(), Mlp(seed=1).state_dict(), rtol=0, atol=0)

    simulate({"dp": 5}, script)
    assert offline == [False, False, True, True, True]
