"""The model that comes out is the model that went in, and replaces nothing."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from train.in_process import train
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from meshwright.checkpoint.reading import Reader
from meshwright.errors import InputError
from meshwright.train.tools.export import export_run

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    model = shutil.copytree(tiny_folder, folder / "instruct")
    GenerationConfig(eos_token_id=[1, 7], do_sample=True, temperature=0.6).save_pretrained(model)
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (model / "LICENSE").write_text("Terms")
    (model / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    train(model=str(model), steps=2, save_every=1, held_out=0, out=folder / "run")
    return folder / "run"


@pytest.mark.parametrize("version", [1, 2])
def test_all_that_belongs_to_the_model_is_carried_over(run, tmp_path, version):
    run = shutil.copytree(run, tmp_path / "run")
    if version == 1:
        for name in "generation_config.json", "LICENSE":
            (run / "model" / name).unlink()
        text = (run / "run.json").read_text()
        (run / "run.json").write_text(text.replace('"version": 2', '"version": 1'))
    export_run(run, out := tmp_path / "out")
    generation = AutoModelForCausalLM.from_pretrained(out).generation_config
    assert (generation.eos_token_id, generation.temperature) == ([1, 7], 0.6)
    chat = AutoTokenizer.from_pretrained(out).apply_chat_template
    assert chat([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"
    assert (out / "LICENSE").read_text() == "Terms"
    assert (out / "model.safetensors").stat().st_mode == (out / "LICENSE").stat().st_mode


def test_the_files_of_the_tokenizer_come_out_as_they_went_in(run, tmp_path):
    export_run(run, tmp_path)
    for name in "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        assert (tmp_path / name).read_bytes() == (run.parent / "instruct" / name).read_bytes()


@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("BFloat16", torch.bfloat16)])
def test_any_checkpoint_is_exported_in_the_type_asked_for(run, tmp_path, name, dtype):
    assert export_run(run / "checkpoint-1", tmp_path, name) == (1, None)
    expected = Reader(run / "checkpoint-1").whole(f"model.{NORM}").to(dtype)
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors")[NORM], expected, rtol=0, atol=0
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto").dtype == dtype


@pytest.mark.parametrize("name", ["pytorch_model.bin", "config.json", "tokenizer.json", "a.gguf"])
def test_a_folder_with_a_part_of_another_model_is_left_as_it_is(run, tmp_path, name):
    (tmp_path / name).write_text("theirs")
    with pytest.raises(InputError, match=f"{name} exists already"):
        export_run(run, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_a_file_in_place_of_the_folder_is_not_blamed_on_the_disk(run):
    with pytest.raises(InputError, match=r"File exists\. Give another folder"):
        export_run(run, run / "run.json")


def test_a_damaged_checkpoint_names_the_command_for_an_earlier_one(run, tmp_path):
    run, out = shutil.copytree(run, tmp_path / "run"), tmp_path / "out"
    os.truncate(next((run / "checkpoint-2").glob("__0_*")), 10)
    with pytest.raises(InputError, match=f"damaged.*meshwright export {run}/checkpoint-1 {out}"):
        export_run(run, out)
    assert export_run(run / "checkpoint-1", out) == (1, None)


def test_a_refused_export_leaves_nothing_in_the_way_of_the_next(tiny_folder, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    train(model=str(tiny_folder), steps=2, save_every=1, held_out=0, use_ema=True, out=run)
    index = json.loads((run / "checkpoint-2/checkpoint.json").read_text())
    record = index["content"]["tensors"][f"optimizer.{NORM}.ema"]["chunks"][0]["record"]
    with (run / "checkpoint-2" / record["file"]).open("r+b") as file:
        file.seek(record["offset"])
        file.write(b"damage")
    with pytest.raises(InputError, match="Export an earlier one"):
        export_run(run, out)
    assert not os.listdir(out)
    assert export_run(run / "checkpoint-1", out) == (1, out / "ema")
    assert {*os.listdir(out)} == {*os.listdir(out / "ema"), "ema"}


def test_a_start_that_took_no_step_leaves_none_of_its_model(run, tiny_folder, tmp_path):
    shutil.copytree(run / "model", tmp_path / "model")
    shutil.copy(run / "run.json", tmp_path)
    train(model=str(tiny_folder), steps=1, held_out=0, out=tmp_path)
    export_run(tmp_path, out := tmp_path / "out")
    assert GenerationConfig.from_pretrained(out).eos_token_id == 2
    assert not {"LICENSE", "chat_template.jinja"} & {*os.listdir(out)}


def test_generation_settings_in_an_old_config_are_carried_over(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "old")
    (model / "generation_config.json").unlink()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"do_sample": True, "top_p": 0.6}))
    train(model=str(model), steps=1, held_out=0, out=tmp_path / "run")
    export_run(tmp_path / "run", out := tmp_path / "out")
    for folder in model, out:
        assert AutoModelForCausalLM.from_pretrained(folder).generation_config.top_p == 0.6, folder
