"""Each field of `Strategy` changes the prediction, or is listed here with the reason why not."""

import dataclasses

import pytest
from models.folders import write_config

from meshwright import Strategy
from meshwright.train.config_loader import load_run_config
from meshwright.train.tools.planning import plan_run

PIPELINE = {"mesh": "pp=2", "micro_batches": 4}
BF16 = {"precision": "bf16"}
PREDICTED = {
    "micro_batches": ({}, 2),
    "sharding_stage": ({}, 3),
    "sharding_degree": ({"mesh": "dp=4", "sharding_stage": 3}, 2),
    "sequence_parallel": ({"mesh": "tp=2", "sequence_parallel": False}, True),
    "context_exchange": ({"mesh": "cp=2", "context_exchange": "all_gather"}, "all_to_all"),
    "schedule": (PIPELINE, "gpipe"),
    "virtual_stages": (PIPELINE | {"schedule": "interleaved"}, 2),
    "pipeline_cuts": (PIPELINE, "model.layers.1"),
    "recompute": ({}, "full"),
    "offload_optimizer": ({}, True),
    "offload_activations": ({}, True),
    "precision": ({}, "bf16"),
    "autocast": (BF16, True),
    "high_precision_ops": (BF16, "linear"),
    "low_precision_ops": (BF16, "cross_entropy"),
    "clip_grad_norm": ({}, 1.0),
    "compile": ({}, False),
    "bitwise": ({}, True),
}
"""For each field, the keys under which it matters, and a value of it."""
COSTS_NOTHING = {
    "loss_scale": "every value is one multiplication",
    "cuda_graphs": "the prediction takes it that the host keeps up",
}


def test_every_field_is_accounted_for():
    assert {field.name for field in dataclasses.fields(Strategy)} == {*PREDICTED, *COSTS_NOTHING}


@pytest.mark.slow
@pytest.mark.parametrize("field", PREDICTED)
def test_the_field_changes_the_prediction(tmp_path, field):
    write_config(tmp_path, num_hidden_layers=4)
    keys, value = PREDICTED[field]
    keys = {"model": str(tmp_path), "mesh": "dp=2", "hardware": "h100-80gb", "seq_len": 16} | keys
    before, after = (
        plan_run(load_run_config(None, own)).search.predictions[0]
        for own in (keys, keys | {field: value})
    )
    assert (before.step_seconds, before.memory) != (after.step_seconds, after.memory)
