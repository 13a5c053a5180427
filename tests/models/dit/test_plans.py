"""What the planner makes of the models, at full size too."""

import json
from pathlib import Path

import pytest
import torch
from support.diffusion import DIFFUSION

from meshwright.api.preview import preview
from meshwright.layout.mesh import Mesh
from meshwright.models.dit.build import build_model
from meshwright.models.dit.source import load_config
from meshwright.strategy import Strategy

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
SHARED = Path(__file__).parents[4] / "shared" / "configs"
COLUMNS = ("qkv", "fc1", "wq", "wk", "wv", "w1", "w3", "adaLN_modulation.1")
ROWS = ("attn.proj", "fc2", "wo", "w2")


def on_meta(config):
    with torch.device("meta"):
        return build_model(config)


def check_plan(config, rows, sizes, **strategy):
    """Every matrix of every block is split over tp, and each stage has its share of the blocks."""
    batch = {"latents": torch.zeros(rows, *config.sample_shape), "labels": torch.zeros(rows).long()}
    strategy = Strategy(sharding_stage=1, precision="bf16", **strategy)
    plan = preview(on_meta(config), batch, Mesh.of(sizes), strategy=strategy, **DIFFUSION).plan
    stages = {}
    for row in plan.placements():
        if row["name"].startswith(("blocks", "layers")) and len(row["shape"]) == 2:
            module = row["name"].removesuffix(".weight")
            assert module.endswith(COLUMNS + ROWS)
            assert row["placements"]["tp"].startswith(f"shard({int(module.endswith(ROWS))}"), module
            stages[module.split(".")[1]] = row["stage"]
    count = sizes.get("pp", 1)
    assert list(stages.values()) == [
        n * count // config.num_layers for n in range(config.num_layers)
    ]


@pytest.mark.parametrize(
    ("name", "parameters"), [("dit-xl/2", 675_129_632), ("largedit-3b", 4_237_430_816)]
)
def test_parameter_counts(name, parameters):
    assert sum(p.numel() for p in on_meta(load_config(name)).parameters()) == parameters


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs PaddleMIX's configs in ../shared")
@pytest.mark.parametrize(
    ("file", "name"),
    [("DiT_XL_patch2.json", "dit-xl/2"), ("LargeDiT_3B_patch2.json", "largedit-3b")],
)
def test_upstreams_files_are_the_sizes_of_those_names(file, name):
    assert load_config(SHARED / file) == load_config(name)


@pytest.mark.parametrize(
    ("file", "name", "keys"),
    [
        ("DiT_small.json", "dit-s/4", {"patch_size": 4, "num_layers": 12}),
        ("LargeDiT_small.json", "largedit-3b", {"qk_norm": False, "use_fused_rms_norm": True}),
    ],
)
def test_files_in_that_form_are_the_sizes_of_those_names(tmp_path, file, name, keys):
    small = {"num_attention_heads": 2, "attention_head_dim": 8, "sample_size": 8, "num_classes": 3}
    (tmp_path / file).write_text(json.dumps(keys | small | {"out_channels": 8}))
    assert load_config(tmp_path / file) == load_config(name, small)


@pytest.mark.parametrize(("name", "rows"), [("dit-s/2", 1024), ("largedit-7b", 2)])
def test_attention_the_mlp_and_the_modulation_are_split_at_any_batch_size(name, rows):
    check_plan(load_config(name, {"num_layers": 2}), rows, {"tp": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows", "sizes", "micro_batches"),
    [
        ("dit-xl/2", 256, {"pp": 2, "dp": 2, "tp": 2}, 4),
        ("largedit-3b", 64, {"dp": 2, "tp": 4}, 1),
        ("largedit-7b", 64, {"pp": 2, "dp": 2, "tp": 2}, 4),
    ],
)
def test_full_sizes_plan(name, rows, sizes, micro_batches):
    check_plan(load_config(name), rows, sizes, micro_batches=micro_batches)
