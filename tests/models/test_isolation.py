"""The trial that decides whether a model's sequences may be packed."""

import pytest
import torch
from support.packing import TOLERANCE, error_of, model_of, trial_of
from support.zoo import tiny_config
from transformers import AutoConfig, AutoModelForCausalLM

from meshwright.models.isolation import isolation_of


def trial(config, longest=500, row=4096):
    return isolation_of(AutoModelForCausalLM, config, longest, row)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "qwen3_moe"])
def test_what_is_packed_has_the_gradients_of_each_sequence_alone(architecture):
    model = model_of(architecture)
    assert trial_of(model) == ("", True, False)
    assert error_of(model, packed=True) < TOLERANCE


@pytest.mark.parametrize("architecture", ["mamba", "qwen3_next", "bloom", "roberta"])
def test_state_or_positions_that_cross_a_boundary_are_found_and_padding_is_right(architecture):
    model = model_of(architecture)
    assert "affects the next" in trial_of(model).obstacle
    assert error_of(model, packed=False) < TOLERANCE < error_of(model, packed=True)


def test_a_model_of_any_size_is_tried_and_the_generator_is_left_alone():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
    state = torch.get_rng_state()
    assert not trial(AutoConfig.for_model("llama", num_hidden_layers=4, **sizes)).obstacle
    assert torch.equal(state, torch.get_rng_state())


def test_positions_that_change_with_the_longest_sequence_matter_only_if_the_data_is_that_long():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_type": "longrope"}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    config = tiny_config("phi3", rope_parameters=factors | {"rope_theta": 1e4}, **lengths)
    assert trial(config, 4000, 4096)[:2] == ("", True)
    assert trial(config, 5000, 5000)[:2] != ("", True)


def test_a_scale_that_counts_from_the_start_of_the_row_matters_only_in_rows_that_long():
    config = AutoConfig.for_model("llama4_text", num_hidden_layers=4)
    assert not trial(config, 4000, 4096).obstacle
    assert trial(config, 9000, 20000).obstacle


def test_dropout_and_a_balance_loss_are_noticed():
    assert trial(tiny_config("gpt2", resid_pdrop=0.1), 30, 64) == ("", True, True)
    assert "balance loss" in trial(tiny_config("mixtral", output_router_logits=True)).obstacle


def test_a_model_that_cannot_be_tried_is_not_packed():
    assert "fails" in trial(tiny_config("llama", hidden_act="none")).obstacle
