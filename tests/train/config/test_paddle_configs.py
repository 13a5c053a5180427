"""PaddleNLP's run configs."""

import inspect
import json
import re
from pathlib import Path

import pytest

from meshwright import Strategy
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.train.config.files import RunFile
from meshwright.train.config.keys import marks_of
from meshwright.train.config.paddle import no_effect, translation
from meshwright.train.config.paddle.keys import Becomes, Ignored, PaddleKeys
from meshwright.train.config_loader import STRATEGY_KEYS, declared_keys, load_run_config
from meshwright.train.resolving import resolved
from meshwright.train.trainer.optimizer import learning_rate

SHARED = Path(__file__).parents[4] / "shared"
BASE = {"model_name_or_path": "qwen/qwen-7b", "max_steps": 50, "do_train": True}


@pytest.fixture
def load(tmp_path):
    def load(keys, flags=None, *assignments):
        (tmp_path / "run.json").write_text(json.dumps(BASE | keys))
        return load_run_config(tmp_path / "run.json", flags or {}, assignments)

    return load


def test_what_a_file_leaves_out_has_paddlenlps_default(load):
    config = resolved(load({}), 4)
    assert (
        config.training.batch_size,
        config.task_config.seq_len,
        config.training.seed,
        config.parallel.mesh,
    ) == (
        32,
        1024,
        42,
        {"dp": 4},
    )
    assert (config.optimizer.lr, config.optimizer.min_lr, config.optimizer.lr_schedule) == (
        5e-5,
        1e-5,
        "linear",
    )
    assert (config.optimizer.weight_decay, config.optimizer.no_decay) == (0, ("bias", "norm"))
    assert (config.parallel.mode, config.parallel.device, config.model.pretrained) == (
        "dynamic",
        "cuda",
        False,
    )
    assert (
        config.checkpoint.save_every,
        config.checkpoint.keep_checkpoints,
        config.data.split,
    ) == (500, 0, (949, 50, 1))
    assert config.strategy == Strategy(schedule="1f1b", clip_grad_norm=1, sequence_parallel=False)
    assert config.no_effect == {}


PIPELINE = {"pipeline_parallel_degree": 2, "to_static": 1, "virtual_pp_degree": 3}
OFFLOADED = {"offload_optimizer": True}


@pytest.mark.parametrize(
    ("keys", "strategy"),
    [
        ({"max_grad_norm": 0}, {"clip_grad_norm": None}),
        ({"bf16": 1}, {"precision": "bf16", "autocast": True}),
        ({"fp16": "True", "fp16_opt_level": "O2"}, {"precision": "fp16", "loss_scale": 32768}),
        (
            {"bf16": "y", "fp16_opt_level": "o2", "amp_custom_black_list": ["reduce_sum", "sin"]},
            {"precision": "bf16", "high_precision_ops": ("sum", "sin")},
        ),
        ({"sharding": "stage2 offload"}, {"sharding_stage": 2} | OFFLOADED),
        ({"sharding": "stage2", "offload_optimizer": True}, {"sharding_stage": 2} | OFFLOADED),
        ({"offload_optim": True}, OFFLOADED),
        ({"tensorwise_offload_optimizer": 1}, OFFLOADED),
        (
            {"recompute": 1, "offload_recompute_inputs": 1, "to_static": 1},
            {"recompute": "full", "offload_activations": True},
        ),
        ({"sharding": "stage3", "sharding_parallel_degree": 1}, {}),
        (
            {"sharding": "stage1", "sharding_parallel_degree": 4},
            {"sharding_stage": 1, "sharding_degree": 4},
        ),
        ({"recompute": "true"}, {"recompute": "full"}),
        ({"recompute": 1, "recompute_granularity": "core_attn"}, {"recompute": "selective"}),
        ({"gradient_accumulation_steps": 4}, {"micro_batches": 4}),
        (PIPELINE | {"pipeline_schedule_mode": "FThenB"}, {"schedule": "gpipe"}),
        (
            PIPELINE | {"pipeline_schedule_mode": "ZBH1", "to_static": 0},
            {"schedule": "zero_bubble"},
        ),
        (
            PIPELINE | {"pipeline_schedule_mode": "VPP"},
            {"schedule": "interleaved", "virtual_stages": 3},
        ),
    ],
)
def test_keys_become_the_strategy(load, keys, strategy):
    defaults = {"schedule": "1f1b", "clip_grad_norm": 1, "sequence_parallel": False}
    assert load(keys).strategy == Strategy(**defaults | strategy)


def test_either_kind_of_key_overrides_the_file(load):
    keys = {"bf16": 1, "amp_custom_white_list": ["lookup_table"], "per_device_train_batch_size": 2}
    flags = {"steps": "3", "precision": "FP32", "batch_size": "5", "tokenizer": "bytes"}
    config = resolved(load(keys, flags, "max_seq_length=16", "model_name_or_path=m"), 2)
    assert (
        config.training.steps,
        config.training.batch_size,
        config.task_config.seq_len,
        config.model.name,
    ) == (3, 5, 16, "m")
    assert (config.strategy.precision, config.task_config.tokenizer) == ("fp32", "bytes")
    assert "amp_custom_white_list" in config.no_effect
    assert resolved(load(keys, flags, "gradient_accumulation_steps=3"), 2).training.batch_size == 12


def test_a_run_keeps_its_global_batch_on_fewer_devices(load):
    config = load({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4})
    earlier = RunFile({}, {}, resolved(config, 8).values())
    with pytest.warns(MeshwrightWarning, match="global batch of 24, but .* has 64"):
        config = resolved(config, 3, earlier)
    assert (config.training.batch_size, config.strategy.micro_batches) == (64, 11)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"use_flash_attention": 0}, "use_flash_attention"),
        ({"bf16": 1, "scale_loss": 1024}, "scale_loss"),
        (PIPELINE, "virtual_pp_degree"),
        ({"recompute": 1, "offload_recompute_inputs": 1}, "offload_recompute_inputs"),
        ({"tensor_parallel_config": "enable_anything"}, "enable_anything"),
        ({"sharding": "stage1", "sharding_parallel_config": "enable_overlap"}, "enable_overlap"),
    ],
)
def test_what_does_nothing_is_listed(load, keys, named):
    assert list(load(keys).no_effect) == [named]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rat": 1}, 'unknown key "learning_rat".*Did you mean "learning_rate"'),
        ({"sequence_parallel_config": "enable_avg"}, 'unknown token "enable_avg".*gradinent'),
        ({"max_steps": -1}, "max_steps is -1"),
        ({"steps": 5}, "steps and max_steps are both given"),
        ({"bf16": 1, "fp16": 1}, "Keep one"),
        ({"bf16": "maybe"}, "bf16 is 'maybe'"),
        ({"sharding": "stage4"}, "sharding is 'stage4'"),
        ({"device": "xpu"}, "device is 'xpu'"),
        ({"split": "9,x"}, "three proportions"),
        ({"lr_scheduler_type": "polynomial"}, "lr_scheduler_type is 'polynomial'"),
    ],
)
def test_a_bad_key_is_named_as_it_was_written(load, keys, message):
    with pytest.raises(InputError, match=message):
        load(keys)


def test_a_file_saved_on_windows_reads_the_same(load, tmp_path):
    keys = {"bf16": True, "recompute": False, "sequence_parallel": True, "do_eval": True}
    spelled = {"BF16": "True", "recompute": 0, "sequence_parallel": "true", "do_eval": 1}
    text = json.dumps(BASE | spelled, indent=2).replace("\n", "\r\n\r\n")
    (tmp_path / "RUN.JSON").write_bytes(text.encode("utf-8-sig"))
    assert load_run_config(tmp_path / "RUN.JSON", {}) == load(keys)


def test_the_learning_rates_are_upstreams(load):
    keys = {"learning_rate": 3e-5, "min_learning_rate": 3e-6, "warmup_steps": 30}
    rates = [learning_rate(load(keys | {"warmup_ratio": 0.01}), k) for k in (1, 30, 40, 50)]
    assert rates == pytest.approx([1e-6, 3e-5, 1.65e-5, 3e-6])
    keys |= {"warmup_steps": 0, "warmup_ratio": 0.05, "decay_steps": 10}
    cosine = load(keys | {"lr_scheduler_type": "cosine"})
    rates = [learning_rate(cosine, k) for k in (1, 5, 10, 11)]
    assert rates == pytest.approx([1.2e-5, 3e-6 + 0.75 * 2.7e-5, 3e-6, 3e-6])


def test_every_key_is_translated_or_listed_as_having_no_effect():
    """A key that is declared and never read would be accepted, and then ignored in silence."""
    read = inspect.getsource(translation) + inspect.getsource(no_effect)
    for key, field in PaddleKeys.model_fields.items():
        is_marked = marks_of(field, Becomes) or marks_of(field, Ignored)
        assert is_marked or re.search(rf"\b{key}\b", read), key


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference pages")
def test_every_documented_key_and_token_is_known(load):
    page = (SHARED / "reference/run-configs.md").read_text()
    keys, tokens = page.split("## Degrees and batch")[0].split("## Tokens in")
    firsts = (line.split("|")[1] for line in keys.splitlines() if line.startswith("| `"))
    documented = {key for cell in firsts for key in re.findall(r"`(\w+)`", cell)}
    assert len(documented) > 70 and documented <= {
        *declared_keys(),
        *STRATEGY_KEYS,
        *PaddleKeys.model_fields,
    }
    strings = []
    for cells in (line.split("|") for line in tokens.splitlines() if re.match(r"\| [`|]", line)):
        strings = re.findall(r"`(\w+)`", cells[1]) or strings
        words = re.findall(r"`(\w+)`", cells[2])
        config = load(dict.fromkeys(strings, " ".join(words)))
        assert not any("unknown" in config.no_effect[word] for word in words)
