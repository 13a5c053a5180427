"""Qwen 1 and PaddleNLP's files, as transformers' classes."""

import json

import pytest
import torch
import torch.nn.functional as F
from models.folders import write_config, write_weights
from safetensors.torch import save_file
from support.small import EAGER

import meshwright as mw
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.job.simulator import simulate
from meshwright.models.causal_lm import meta_model
from meshwright.models.source import find_model

WIDTH, HEADS, MLP, VOCABULARY, BASE = 32, 4, 48, 67, 500
CONFIG = {
    "model_type": "qwen",
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": 2,
    "kv_channels": 8,
    "ffn_hidden_size": 2 * MLP,
    "vocab_size": VOCABULARY,
    "rotary_emb_base": BASE,
    "layer_norm_epsilon": 1e-3,
    "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
}
IDS = torch.randint(VOCABULARY, (2, 32), generator=torch.Generator().manual_seed(0))


def qwen1_tensors():
    block = {
        "ln_1.weight": (WIDTH,),
        "ln_2.weight": (WIDTH,),
        "attn.c_proj.weight": (WIDTH, WIDTH),
        "attn.c_attn.weight": (3 * WIDTH, WIDTH),
        "attn.c_attn.bias": (3 * WIDTH,),
        "mlp.w1.weight": (MLP, WIDTH),
        "mlp.w2.weight": (MLP, WIDTH),
        "mlp.c_proj.weight": (WIDTH, MLP),
        "attn.rotary_emb.inv_freq": (4,),
    }
    shapes = {f"transformer.h.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes |= dict.fromkeys(("transformer.wte.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    shapes["transformer.ln_f.weight"] = (WIDTH,)
    torch.manual_seed(0)
    return {name: torch.randn(shape) * 0.3 + (len(shape) == 1) for name, shape in shapes.items()}


def direct_logits(tensors, ids):
    w = {name.removeprefix("transformer."): tensor.double() for name, tensor in tensors.items()}
    size, length = WIDTH // HEADS, ids.shape[1]
    angles = torch.arange(length)[:, None] * BASE ** (-torch.arange(0, size, 2).double() / size)

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * w[f"{name}.weight"]

    def turned(x):
        a, b = x.chunk(2, -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
        )

    x = w["wte.weight"][ids]
    for h in "h.0", "h.1":
        qkv = norm(x, f"{h}.ln_1") @ w[f"{h}.attn.c_attn.weight"].T + w[f"{h}.attn.c_attn.bias"]
        q, k, v = (part.unflatten(-1, (HEADS, size)).transpose(1, 2) for part in qkv.chunk(3, -1))
        scores = turned(q) @ turned(k).mT / size**0.5
        scores += torch.full((length, length), -torch.inf).triu(1)
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ w[f"{h}.attn.c_proj.weight"].T
        y = norm(x, f"{h}.ln_2")
        y = (y @ w[f"{h}.mlp.w1.weight"].T) * F.silu(y @ w[f"{h}.mlp.w2.weight"].T)
        x = x + y @ w[f"{h}.mlp.c_proj.weight"].T
    return (norm(x, "ln_f") @ w["lm_head.weight"].T).float()


def as_paddle(tensors, prefixes, gate, up):
    """Linear weights transposed, and the gate and the up projection as one."""
    tensors = {name.replace(*prefixes): tensor for name, tensor in tensors.items()}
    for name in [name for name in tensors if gate in name]:
        both = [tensors.pop(name), tensors.pop(name.replace(gate, up))]
        tensors[name.replace(gate, "gate_up_fused_proj")] = torch.cat(both)
    linear = [n for n, t in tensors.items() if t.ndim == 2 and "wte" not in n and "embed" not in n]
    return tensors | {name: tensors[name].T.contiguous() for name in linear}


def logits_on(sizes, folder):
    def script(mesh):
        model, batch = meta_model(find_model(str(folder))), {"input_ids": IDS, "labels": IDS}
        run = mw.distribute(model, None, batch, mesh, strategy=EAGER, weights=folder)
        return run.predict()({"input_ids": IDS}).logits

    return simulate(sizes, script)[0]


@pytest.mark.parametrize(("paddle", "sizes"), [(False, {"tp": 2, "pp": 2}), (True, {"tp": 2})])
def test_a_qwen1_checkpoint_gives_the_logits_of_a_direct_implementation(tmp_path, paddle, sizes):
    tensors = qwen1_tensors()
    saved = as_paddle(tensors, ("transformer.", "qwen."), "w2", "w1") if paddle else tensors
    save_file(saved, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), "utf-8-sig" if paddle else "utf-8")
    assert type(meta_model(find_model(str(tmp_path)))).__name__ == "Qwen2ForCausalLM"
    expected = direct_logits(tensors, IDS)
    torch.testing.assert_close(logits_on(sizes, tmp_path), expected, rtol=1e-4, atol=1e-4)


def test_paddlenlps_llama_with_fused_weights_gives_the_same_logits(tmp_path):
    model = write_weights(tmp_path)
    tensors = {name: p.detach() for name, p in model.named_parameters()}
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        by_kv_head = torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1)
        tensors[name.replace("q_proj", "qkv_proj")] = by_kv_head.flatten(0, 1)
    saved = as_paddle(tensors, ("model.", "llama."), "gate_proj", "up_proj")
    save_file(saved, tmp_path / "model.safetensors")
    torch.testing.assert_close(logits_on({"tp": 2}, tmp_path), model(IDS).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transformer.h.1.attn.c_attn.bias": None}, r"no tensor for model\.layers\.1.*q_proj\.b"),
        ({"transformer.h.0.attn.c_attn.weight": torch.ones(99, 32)}, r"\[99, 32\].*h\.0\.attn\.c"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, change, message):
    tensors = {name: t for name, t in (qwen1_tensors() | change).items() if t is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(InputError, match=message):
        logits_on({"tp": 1}, tmp_path)


@pytest.mark.parametrize("change", [{"rotary_pct": 0.5}, {"no_bias": False}, {"kv_channels": 128}])
def test_what_qwen2_cannot_stand_for_is_refused(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(InputError, match=next(iter(change))):
        find_model(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "kv_heads", "mlp"), [("llama2-7b", 4, 96), ("llama2-70b", 4, 96), ("qwen-72b", 4, 48)]
)
def test_a_shrunk_model_has_all_that_follows_from_its_sizes(name, kv_heads, mlp):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 96}
    source = find_model(name).resized({**sizes, "num_hidden_layers": 3, "vocab_size": 50})
    layers = meta_model(source).model.layers
    assert (len(layers), layers[0].mlp.up_proj.out_features) == (3, mlp)
    assert layers[0].self_attn.k_proj.weight.shape == (8 * kv_heads, 32)
    assert source.config.rope_parameters == find_model(name).config.rope_parameters
    assert source.config.rope_parameters["rope_theta"] == (1e6 if name == "qwen-72b" else 1e4)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="hidden_size is 100, which the 32 heads"):
        find_model("llama2-7b").resized({"hidden_size": 100})


def test_only_a_hub_name_or_a_wish_brings_trained_weights(tmp_path):
    assert find_model("Qwen/Qwen-7B").location == find_model("qwen/qwen-7b", True).location
    assert find_model("Qwen/Qwen-7B").has_weights
    assert not find_model("meta-llama/Llama-2-7b-hf", pretrained=False).has_weights
    with pytest.warns(MeshwrightWarning, match="fresh weights.*Llama-2-7b-hf"):
        assert not find_model("meta-llama/Llama-2-7b").has_weights
    write_config(tmp_path)
    with pytest.raises(InputError, match=r"continue_training.*has no weights"):
        find_model(str(tmp_path), pretrained=True)
