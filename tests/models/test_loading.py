import json
import os

import pytest
import torch
from models.folders import write_config, write_tokenizer, write_weights
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, T5Config

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.models.causal_lm import load_model, meta_model
from meshwright.models.source import find_model
from meshwright.models.tokenizer import load_tokenizer
from meshwright.train.tasks.base import count_parameters


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-7b", 6_738_415_616),
        ("llama2-7b", 6_738_415_616),
        ("Llama2-13B", 13_015_864_320),
        ("llama2-70b", 68_976_648_192),
        ("meta-llama/Llama-2-7b-hf", 6_738_415_616),
        ("qwen-7b", 7_721_324_544),
        ("Qwen/Qwen-14B", 14_167_290_880),
        ("qwen-72b", 72_287_920_128),
    ],
)
def test_a_built_in_size_has_its_published_count_and_no_storage(name, parameters):
    model = meta_model(find_model(name))
    assert count_parameters(model) == parameters
    assert all(parameter.is_meta for parameter in model.parameters())


def test_weights_load_in_fp32_and_in_training_mode(tmp_path):
    saved = write_weights(tmp_path, torch.bfloat16)
    model = load_model(find_model(str(tmp_path)))
    assert model.training
    torch.testing.assert_close(model.state_dict(), saved.float().state_dict(), rtol=0, atol=0)


def test_a_config_alone_gives_fp32_weights_from_the_seed(tmp_path):
    write_config(tmp_path, dtype="bfloat16")

    def head(seed):
        torch.manual_seed(seed)
        return load_model(find_model(str(tmp_path))).lm_head.weight

    assert head(0).dtype == torch.float32
    assert torch.equal(head(0), head(0))
    assert not torch.equal(head(0), head(1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "is missing"),
        (
            lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
            r"has shape \[3\], not \[32\]",
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, damage, message):
    write_weights(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"model.norm.weight {message}"):
        load_model(find_model(str(tmp_path)))


@pytest.mark.parametrize("name", ["model.safetensors", "model_state.pdparams"])
def test_unreadable_weights_are_not_replaced_by_fresh_ones(tmp_path, name):
    write_config(tmp_path)
    (tmp_path / name).write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot load the weights"):
        load_model(find_model(str(tmp_path)))


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_config(tmp_path)
    torch.save({"model.norm.weight": MakesFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickle"):
        load_model(find_model(str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_a_model_runs_no_code_of_its_own(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="never runs"):
        find_model(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder: None, "holds no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: T5Config().save_pretrained(folder), "not a causal language model"),
        (lambda folder: write_config(folder, quantization_config={"bits": 4}), "quantized"),
    ],
)
def test_a_folder_that_cannot_be_trained_is_refused(tmp_path, write, message):
    write(tmp_path)
    with pytest.raises(InputError, match=message):
        find_model(str(tmp_path))


def test_only_a_position_table_limits_the_length(tmp_path):
    GPT2Config(n_positions=16).save_pretrained(tmp_path)
    assert find_model(str(tmp_path)).longest_sequence == 16
    assert find_model("llama2-7b").longest_sequence is None


def test_the_tokenizer_is_the_models_own_or_the_one_named(tmp_path):
    write_weights(tmp_path)
    expected = write_tokenizer(tmp_path).encode("the statement").ids
    for model, name in [(str(tmp_path), None), ("llama2-7b", str(tmp_path))]:
        tokenizer = load_tokenizer(find_model(model), name)
        assert tokenizer.encode(["the statement"]) == [expected]
        assert tokenizer.end_of_text == 1


def test_fresh_weights_fall_back_to_bytes_with_a_warning(tmp_path):
    write_config(tmp_path)
    with pytest.warns(MeshwrightWarning, match="--tokenizer"):
        tokenizer = load_tokenizer(find_model(str(tmp_path)), None)
    assert tokenizer.encode(["aé"]) == [[97, 195, 169]]


def test_trained_weights_take_bytes_only_when_asked(tmp_path):
    write_weights(tmp_path)
    source = find_model(str(tmp_path))
    with pytest.raises(InputError, match="no tokenizer"):
        load_tokenizer(source, None)
    assert load_tokenizer(source, "bytes").encode(["a"]) == [[97]]


def test_a_tokenizer_without_a_vocabulary_is_refused(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="--tokenizer"):
        load_tokenizer(find_model("llama2-7b"), str(tmp_path))
