"""LoRA, frozen modules and Muon in the trainer, against plain PEFT and torch on one device."""

import json
import shutil

import pytest
import torch
from models.folders import write_config
from peft import LoraConfig, PeftModel, get_peft_model
from support.compare import assert_same_run
from support.multimodal import vision_language_model
from support.zoo import tiny_model
from train.in_process import configured
from train.tasks.with_reference import ANCHORED, alone, on_simulated_ranks
from transformers import AutoModelForCausalLM

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.models.reference import WithReference
from meshwright.train.tasks.registry import TASKS, open_task
from meshwright.train.tools.planning import plan_run
from meshwright.train.trainer.optimizer import make_optimizer

SMOOTH = {"adam_epsilon": 1e-4}
slow = pytest.mark.slow
LAYOUTS = [
    ({"dp": 2, "tp": 2}, {"sharding_stage": 3}),
    pytest.param({"dp": 2}, {}, marks=slow),
    pytest.param({"tp": 2}, {"mode": "dynamic"}, marks=slow),
    pytest.param({"pp": 2}, {"micro_batches": 2}, marks=slow),
    pytest.param({"cp": 2}, {"recompute": "full"}, marks=slow),
]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "anchored", ANCHORED)


def pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder).train()


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    torch.manual_seed(0)
    options = LoraConfig(
        r=2,
        target_modules=["q_proj", "down_proj"],
        modules_to_save=["norm"],
        use_rslora=True,
        init_lora_weights=False,
    )
    model = get_peft_model(pretrained(tiny_folder), options)
    with torch.no_grad():
        model.get_base_model().model.norm.modules_to_save.default.weight.add_(0.5)
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def trained(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def adapted_modules(**keys):
    names = trained(open_task(configured(lora_rank=2, **keys)).meta_model())
    return {name.partition(".lora_")[0] for name in names}


@pytest.mark.parametrize(("sizes", "keys"), LAYOUTS)
def test_a_new_adapter_trains_as_plain_peft_does(tiny_folder, sizes, keys):
    config = configured(model=str(tiny_folder), lora_rank=4, lora_alpha=6, **SMOOTH, **keys)
    options = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")
    plain = get_peft_model(pretrained(tiny_folder), options).get_base_model()
    start = open_task(config).whole_model().state_dict()
    plain.load_state_dict({n: t for n, t in start.items() if "lora_A" in n}, strict=False)
    records = on_simulated_ranks(config, sizes)
    torch.testing.assert_close(records[0].seen, plain.state_dict(), rtol=0, atol=0)
    assert_same_run(records, alone(config, plain))


def test_a_new_adapter_starts_from_the_seed_with_the_spread_of_peft(tiny_folder):
    def start(seed):
        config = configured(model=str(tiny_folder), lora_rank=64, seed=seed)
        attention = open_task(config).whole_model().model.layers[0].self_attn
        return [each.lora_A.default.weight for each in (attention.q_proj, attention.k_proj)]

    (query, key), again, other = start(0), start(0), start(1)
    assert torch.equal(query, again[0])
    assert not torch.equal(query, key) and not torch.equal(query, other[0])
    theirs = get_peft_model(pretrained(tiny_folder), LoraConfig(r=64)).model.model.layers[0]
    expected = theirs.self_attn.q_proj.lora_A.default.weight
    torch.testing.assert_close(query.aminmax(), expected.aminmax(), rtol=0.01, atol=0)


@pytest.mark.parametrize(("sizes", "keys"), [pytest.param(*LAYOUTS[0], marks=slow), *LAYOUTS[1:]])
def test_an_adapter_folder_goes_on_beside_a_frozen_copy(tiny_folder, adapter, sizes, keys):
    config = configured(model=str(adapter), task="anchored", **SMOOTH, **keys)
    policy, reference = (
        PeftModel.from_pretrained(pretrained(tiny_folder), adapter, is_trainable=is_policy).model
        for is_policy in (True, False)
    )
    expected = alone(config, WithReference(policy.train(), reference))
    assert_same_run(on_simulated_ranks(config, sizes), expected)


def test_an_adapter_folder_is_loaded_as_peft_loads_it(tiny_folder, adapter):
    config = configured(model=str(adapter), lora_dropout=0.25)
    theirs = PeftModel.from_pretrained(pretrained(tiny_folder), adapter, is_trainable=True).model
    ours = open_task(config).whole_model()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert trained(ours) == trained(theirs)
    assert ours.model.layers[0].mlp.down_proj.lora_dropout.default.p == 0.25


def test_the_reference_of_a_new_adapter_is_the_base_and_takes_no_memory(tiny_folder):
    config = configured(model=str(tiny_folder), task="anchored", lora_rank=2, **SMOOTH)
    model = open_task(config).whole_model()
    assert {*model.reference.parameters()} < {*model.policy.parameters()}
    torch.testing.assert_close(model.reference.state_dict(), pretrained(tiny_folder).state_dict())
    assert_same_run(on_simulated_ranks(config, {"dp": 2}), alone(config, model))


def test_targets_are_the_linear_layers_of_the_language_model_or_those_named(tiny_folder, tmp_path):
    model = str(tiny_folder)
    assert len(adapted_modules(model=model)) == 14
    assert adapted_modules(model=model, lora_targets="layers.1.*.[qv]_proj,lm_head") == {
        *("model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.v_proj", "lm_head")
    }
    assert adapted_modules(model=model, lora_targets="mlp", freeze="layers.[0]") == {
        f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")
    }
    vision_language_model("idefics3").config.save_pretrained(tmp_path)
    found = adapted_modules(model=str(tmp_path), task="anchored")
    assert {name.split(".")[2] for name in found} == {"text_model"}
    found = adapted_modules(model=str(tmp_path), task="anchored", lora_targets="all-linear,fc1")
    assert {name.split(".")[2] for name in found} == {"text_model", "vision_model"}


def test_fused_experts_stay_frozen_and_a_warning_says_so(tmp_path):
    tiny_model("qwen2_moe", num_experts=4, moe_intermediate_size=8).config.save_pretrained(tmp_path)
    with pytest.warns(MeshwrightWarning, match="experts are fused"):
        found = adapted_modules(model=str(tmp_path))
    assert "model.layers.0.mlp.shared_expert.gate_proj" in found
    assert not any(".experts" in name for name in found)
    with pytest.raises(InputError, match='"experts", which matches no linear layer'):
        adapted_modules(model=str(tmp_path), lora_targets="experts")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_alpha": 8}, "lora_alpha is given, and no lora_rank"),
        ({"lora_dropout": 0.1}, "lora_dropout is given, and no lora_rank"),
        ({"lora_rank": 2, "lora_targets": "q_proj,vproj"}, '"vproj", which matches no.*v_proj'),
        ({"freeze": "layers.2"}, '"layers.2", which matches no parameter'),
        ({"freeze": "model"}, "leaves no parameter"),
        ({"freeze": "layers", "lora_rank": 2}, "leaves no layer"),
        ({"freeze": "layers", "optimizer": "muon"}, "no matrix in the model's layers"),
        ({"model": "dit-s/2", "lora_rank": 2}, "lora_rank is for language models"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(tiny_folder, keys, message):
    with pytest.raises(InputError, match=message):
        config = configured(**{"model": str(tiny_folder), **keys})
        make_optimizer(open_task(config).meta_model(), config)


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({}, {"lora_rank": 2}, "is an adapter, which has its own"),
        ({"peft_type": "IA3"}, {}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication="),
        ({"base_model_name_or_path": "/no/such/model"}, {}, "is gone.*--base-model"),
        ({"base_model_name_or_path": None}, {}, "does not say.*--base-model"),
        ({"lora_alpha": float("nan")}, {}, "lora_alpha=nan.*Correct its adapter_config"),
        ({"r": 3}, {}, r"has the shape \[2, 64\]"),
        ({"target_modules": ["q_proj"]}, {}, "down_proj.*and the model does not"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, {}, "has no tensor.*v_proj"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapter, tmp_path, changes, keys, message):
    file = shutil.copytree(adapter, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        open_task(configured(model=str(file.parent), **keys)).starting_weights()


@pytest.mark.parametrize(("sizes", "keys"), [pytest.param(*LAYOUTS[0], marks=slow), LAYOUTS[3]])
def test_frozen_modules_train_as_on_one_device(tiny_folder, sizes, keys):
    config = configured(model=str(tiny_folder), freeze="lm_head,layers.0.mlp", **SMOOTH, **keys)
    plain = pretrained(tiny_folder)
    for module in plain.lm_head, plain.model.layers[0].mlp:
        module.requires_grad_(False)
    assert_same_run(on_simulated_ranks(config, sizes), alone(config, plain))


def test_muon_gets_the_matrices_of_the_layers_and_keeps_its_own_epsilon(tiny_folder):
    config = configured(model=str(tiny_folder), optimizer="Muon", adam_epsilon=0.5)
    model = open_task(config).meta_model()
    muon, adamw = make_optimizer(model, config)
    ((hidden,), (rest,)) = muon.param_groups, adamw.param_groups
    assert {*hidden["params"]} == {p for p in model.model.layers.parameters() if p.ndim == 2}
    assert {*rest["params"]} == {*model.parameters()} - {*hidden["params"]}
    assert (hidden["eps"], rest["eps"]) == (muon.defaults["eps"], 0.5)
    assert hidden["lr"] == rest["lr"] == config.optimizer.lr


@slow
def test_llama_3_8b_keeps_its_frozen_weights_once_in_16_bits(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    write_config(tmp_path, vocab_size=128256, tie_word_embeddings=False, **sizes, **heads)
    keys = {"model": str(tmp_path), "hardware": "h100-80gb", "precision": "bf16", "lora_rank": 16}
    (prediction,) = plan_run(configured(**keys)).search.predictions
    frozen, adapter = 8_030_261_248, 41_943_040
    assert prediction.memory.weights == pytest.approx(2 * frozen + (2 + 4) * adapter, rel=1e-4)


def test_a_smaller_model_for_verify_drops_the_patterns_of_layers_that_it_lacks(tiny_folder):
    config = configured(model=str(tiny_folder), freeze="layers.1,embed_tokens")
    shallow, _ = open_task(config).smaller(1, 1)
    model = open_task(config.replace(**shallow)).meta_model()
    assert {name for name, _ in model.named_parameters()} - trained(model) == {
        "model.embed_tokens.weight"
    }
