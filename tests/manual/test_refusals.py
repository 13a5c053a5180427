"""What the manual run cannot carry out, it refuses by name."""

import dataclasses

import pytest
import torch
from support.diffusion import latent_batch, tiny_dit
from support.zoo import tiny_model, token_batch

from meshwright.errors import BatchError, InputError, MeshError
from meshwright.manual.run import ManualRun, check_supported
from meshwright.strategy import _SWITCH, Strategy, _option

TOKENS = token_batch(8)
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
TWO_EACH = {"virtual_stages": 2, "micro_batches": 2, "compile": False}


def on_meta(architecture="llama", **changes):
    with torch.device("meta"):
        return tiny_model(architecture, num_hidden_layers=4, **changes)


def test_a_meta_model_is_checked_without_a_process_group():
    strategy = Strategy(micro_batches=2, sharding_stage=3, sequence_parallel=True, precision="bf16")
    check_supported(on_meta("qwen2"), TOKENS, {"pp": 2, "dp": 2, "tp": 2}, strategy)


@pytest.mark.parametrize(
    ("named", "sizes", "options"),
    [
        ("fp16", {}, {"precision": "fp16"}),
        ("high_precision_ops", {}, {"precision": "bf16", "high_precision_ops": ["softmax"]}),
        ("low_precision_ops", {}, {"precision": "bf16", "low_precision_ops": ["gelu"]}),
        ('axis "cp"', {"cp": 2}, {}),
        ("size 0", {"dp": 0}, {}),
        ("sharding_degree", {"dp": 4}, {"sharding_stage": 1, "sharding_degree": 3}),
        ("num_attention_heads", {"tp": 3}, {}),
        ("num_key_value_heads", {"tp": 4}, {}),
        ("8 rows", {"dp": 2}, {"micro_batches": 3}),
        ("4 layers", {"pp": 8}, {"micro_batches": 8}),
        ("at least 2 micro_batches", {"pp": 2}, {}),
        ("virtual_stages", {"pp": 2}, TWO_EACH),
        ("equal rounds", {"pp": 2}, {"schedule": "interleaved", "micro_batches": 5}),
        ("compile", {"pp": 2}, {"schedule": "zero_bubble", "micro_batches": 2}),
        ("selective", {"pp": 2}, {**TWO_EACH, "schedule": "zbv", "recompute": "selective"}),
        ("stage=3", {"pp": 2, "dp": 2}, {**TWO_EACH, "schedule": "zbv", "sharding_stage": 3}),
        ("pipeline_cuts", {"pp": 2}, {"micro_batches": 2, "pipeline_cuts": ["lm_head"]}),
        ("pipeline_cuts", {"pp": 2}, {"micro_batches": 2, "pipeline_cuts": ["model.layers.0"]}),
        ("pipeline_cuts", {}, {"pipeline_cuts": ["model.layers.1"]}),
    ],
)
def test_options(named, sizes, options):
    with pytest.raises(InputError, match=named):
        check_supported(on_meta(), TOKENS, sizes, Strategy(**options))


@pytest.mark.parametrize(
    ("named", "make_model", "batch"),
    [
        ("MistralForCausalLM", lambda: on_meta("mistral"), TOKENS),
        ("attention_dropout", lambda: on_meta(attention_dropout=0.1), TOKENS),
        ("attn_implementation", lambda: on_meta(attn_implementation="eager"), TOKENS),
        ("intermediate_size", lambda: on_meta(intermediate_size=33), TOKENS),
        ("sliding_window", lambda: on_meta("qwen2", **SLIDING), TOKENS),
        ("bfloat16", lambda: on_meta().bfloat16(), TOKENS),
        ("position_ids", on_meta, TOKENS | {"position_ids": TOKENS["labels"]}),
        ("labels has shape", on_meta, TOKENS | {"labels": TOKENS["labels"][:, 1:]}),
        ("dict of tensors", on_meta, TOKENS["input_ids"]),
        ("11 tokens", on_meta, token_batch(8, 11)),
        ("sequence_parallel for DiT", tiny_dit, latent_batch()),
    ],
)
def test_models_and_batches(named, make_model, batch):
    with pytest.raises(InputError, match=named):
        check_supported(make_model(), batch, {"tp": 2}, Strategy(sequence_parallel=True))


@pytest.mark.parametrize(
    ("named", "sizes", "batch"),
    [
        ("pp for LargeDiT", {"pp": 2}, latent_batch()),
        ("n_kv_heads", {"tp": 4}, latent_batch()),
        ("with_draws", {}, latent_batch(draws=False)),
        ("rows", {}, latent_batch() | {"noise": latent_batch(rows=4)["noise"]}),
    ],
)
def test_diffusion(named, sizes, batch):
    with pytest.raises(InputError, match=named):
        check_supported(tiny_dit("LargeDiT"), batch, sizes, Strategy())


def test_a_job_of_another_size_and_a_batch_of_another_shape(workers):
    def on_rank():
        def start(dp):
            strategy = Strategy(schedule="gpipe", compile=False)
            return ManualRun(tiny_model(), sgd, TOKENS, {"pp": 2, "dp": dp}, strategy, "cpu")

        def sgd(module):
            return torch.optim.SGD(module.parameters(), lr=0.1)

        with pytest.raises(MeshError, match="need 4 ranks"):
            start(2)
        run = start(1)
        with pytest.raises(BatchError, match="shape of the example batch"):
            run(token_batch(4))
        assert run(TOKENS).isfinite()

    workers(2).run(on_rank)


def test_a_field_of_strategy_that_it_does_not_know_is_refused_by_name():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(Strategy):
        float8: bool = _option(False, _SWITCH, "", decides_numbers=True)

    model, batch = tiny_model(), {"input_ids": (ids := torch.zeros(2, 8).long()), "labels": ids}
    check_supported(model, batch, {"dp": 2}, Later())
    with pytest.raises(InputError, match="the manual run has no float8"):
        check_supported(model, batch, {"dp": 2}, Later(float8=True))
