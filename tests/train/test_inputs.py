import pytest
from models.folders import write_config
from transformers import GPT2Config

from meshwright.errors import InputError
from meshwright.train import inputs
from meshwright.train.config import RunConfig


def test_a_sample_longer_than_the_position_table_is_refused(tmp_path):
    GPT2Config(n_positions=16).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="--seq-len 16 or less"):
        inputs.read_source(RunConfig(model=str(tmp_path), seq_len=17))


def test_a_token_past_the_vocabulary_is_refused(tmp_path):
    write_config(tmp_path, vocab_size=122)
    (tmp_path / "a.txt").write_text("xyz")
    config = RunConfig(model=str(tmp_path), tokenizer="bytes", data=tmp_path / "a.txt")
    with pytest.raises(InputError, match=r"id 122.*vocabulary of 122"):
        inputs.read_samples(config, inputs.read_source(config))


def test_a_model_larger_than_memory_is_refused_before_it_is_built(tmp_path, monkeypatch):
    write_config(tmp_path)
    monkeypatch.setattr(inputs, "memory_bytes", lambda: 200_000)
    config = RunConfig(model=str(tmp_path))
    assert inputs.read_model(config, inputs.read_source(config), copies=1).training
    with pytest.raises(InputError, match="smaller model"):
        inputs.read_model(config, inputs.read_source(config), copies=2)
