"""What holds for every key, those that are added later included."""

import dataclasses
import json
from typing import Annotated

import pytest
from models.folders import write_config
from train.in_process import logged, train

from meshwright import Strategy, strategy
from meshwright.errors import InputError
from meshwright.train.config.keys import DECIDES, NEUTRAL, Section
from meshwright.train.config_loader import STRATEGY_KEYS, as_toml, declared_keys, load_run_config
from meshwright.train.tasks.registry import TASKS

CONFIG = load_run_config(None, {"model": "llama2-7b"})
OTHER_VALUES = {
    "task": "other",
    "optimizer": "muon",
    "lora_rank": 2,
    "lora_alpha": 2.0,
    "lora_dropout": 0.1,
    "lora_targets": "mlp",
    "freeze": "mlp",
    "lr_schedule": "cosine",
    "decay_steps": 5,
    "no_decay": "bias",
    "use_ema": False,
    "precision": "bf16",
    "clip_grad_norm": 1.0,
}


def test_a_key_must_say_whether_it_decides_the_numbers():
    with pytest.raises(TypeError, match="mark the key beta as one of DECIDES"):

        class Unmarked(Section):
            beta: float = 0.1

    with pytest.raises(TypeError, match="mark the key beta"):

        class MarkedTwice(Section):
            beta: Annotated[float, DECIDES, NEUTRAL] = 0.1


def test_a_field_of_strategy_must_say_so_too():
    with pytest.raises(TypeError, match="decides_numbers"):
        strategy._option(False, strategy._SWITCH, "Compute in float8.")
    assert all("decides_numbers" in field.metadata for field in dataclasses.fields(Strategy))


def test_no_key_of_a_task_or_of_strategy_hides_that_of_a_section():
    own = [*CONFIG.task_config.declared(), *STRATEGY_KEYS]
    sections = (field.name for field in dataclasses.fields(CONFIG) if field.name != "task_config")
    for section in (getattr(CONFIG, name) for name in sections):
        own += section.declared() if isinstance(section, Section) else ()
    assert sorted(own) == sorted(CONFIG.values())
    assert CONFIG.values().keys() <= {*declared_keys(), *STRATEGY_KEYS}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"seq_len": 10**9}, "seq_len is 1,000,000,000"),
        ({"micro_batches": 0}, "micro_batches is 0"),
        ({"save": False, "save_every": 2}, "save_every is given"),
        ({"seq_len": 10**6, "batch_size": 10**6}, "batch_size times seq_len"),
    ],
)
def test_every_change_is_validated(changes, message):
    with pytest.raises(InputError, match=message):
        CONFIG.replace(**changes)


def test_there_is_no_way_around_validation():
    with pytest.raises(TypeError, match="skip validation"):
        CONFIG.optimizer.model_copy(update={"lr": -1})
    with pytest.raises(ValueError, match="frozen"):
        CONFIG.optimizer.lr = -1
    with pytest.raises(TypeError, match="preview_every"):
        CONFIG.replace(preview_every=1)


def test_a_config_is_written_flat_and_reads_back_the_same(tmp_path):
    config = CONFIG.replace(mesh="dp=2,tp=2", lr=0.5, seq_len=64, data="a.txt", recompute="full")
    (tmp_path / "run.toml").write_text(as_toml(config))
    assert load_run_config(tmp_path / "run.toml", {}) == config


def test_a_run_does_not_resume_with_another_value_of_any_key_that_decides(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "other", TASKS["pretraining"])
    write_config(tmp_path / "model")
    keys = {"model": str(tmp_path / "model"), "out": tmp_path / "run", "held_out": 0, "steps": 1}
    keys["lora_rank"] = 1
    train(**keys, use_ema=True)
    recorded = json.loads((tmp_path / "run/run.json").read_text())["run"]
    for key in CONFIG.values(DECIDES):
        was = recorded[key]
        other = (
            OTHER_VALUES[key] if key in OTHER_VALUES else was + (1 if type(was) is int else 1e-5)
        )
        with pytest.raises(InputError, match=f"a different run: its {key} is"):
            train(**keys | {"use_ema": True, key: other})


def test_a_key_that_an_older_folder_lacks_had_its_default(tmp_path):
    write_config(tmp_path / "model")
    keys = {"model": str(tmp_path / "model"), "out": tmp_path / "run", "held_out": 0, "seed": 1}
    train(**keys, steps=1)
    later = {"adam_beta2": 0.5, "no_decay": "bias", "use_ema": True, "clip_grad_norm": 1.0}
    saved = json.loads((file := tmp_path / "run/run.json").read_text())
    for key in later:
        del saved["run"][key]
        del (saved["config"]["strategy"] if key in STRATEGY_KEYS else saved["config"])[key]
    del saved["run"]["seed"]  # as if that release had the key, and did not compare it
    file.write_text(json.dumps(saved))
    for key, value in (later | {"seed": 0}).items():
        with pytest.raises(InputError, match=f"a different run: its {key} is"):
            train(**keys | {key: value})
    train(**keys, steps=2)
    assert logged(tmp_path / "run", "step") == [1, 2]
