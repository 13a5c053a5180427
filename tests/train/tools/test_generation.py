"""`meshwright sample` with a language model prints what transformers generates."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from models.folders import VOCABULARY, write_config, write_tokenizer
from PIL import Image
from support.zoo import tiny_model
from train.in_process import train
from train.tasks.with_reference import ANCHORED
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from meshwright.cli.main import main
from meshwright.train.tasks.registry import TASKS
from meshwright.train.tools.export import export_run
from meshwright.train.tools.generation import Decoding, Prompt, TrainedLanguageModel

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUICK = {"steps": 2, "lr": 0.03, "held_out": 0}
slow = pytest.mark.slow


@pytest.fixture
def sample(capsys, monkeypatch):
    monkeypatch.setitem(TASKS, "anchored", ANCHORED)

    def sample(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["sample", *map(str, arguments)])
        found = capsys.readouterr()
        assert stop.value.code == status, found.err
        return found.err if status else found.out

    return sample


def write_model(folder, architecture="llama", **changes):
    model = tiny_model(architecture, vocab_size=VOCABULARY, initializer_range=0.5, **changes)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat"))


def generated(folder, text, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt").input_ids
    network = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(3)
    mask = torch.ones_like(ids)
    new = network.generate(
        ids, attention_mask=mask, max_new_tokens=12, eos_token_id=[1, 2], **options
    )
    start = ids.shape[1] if text.endswith("assistant:") else 0
    return tokenizer.decode(new[0, start:], skip_special_tokens=True) + "\n"


def test_a_prompt_is_a_turn_in_the_template_or_is_continued(sample, model):
    arguments = model, "--prompt", "Hi", "--max-new-tokens", 12
    assert sample(*arguments) == generated(model, "user: Hi<end>assistant:")
    expected = generated(model, "system: Be kind<end>user: Hi<end>assistant:")
    assert sample(*arguments, "--system", "Be kind") == expected
    assert sample(*arguments, "--no-chat") == generated(model, "Hi")
    warm = generated(model, "Hi", do_sample=True, temperature=2.0, top_p=0.9)
    options = "--no-chat", "--temperature", 2, "--top-p", 0.9, "--seed"
    assert sample(*arguments, *options, 3) == warm != sample(*arguments, *options, 4)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {"lora_rank": 2}),
        pytest.param("gpt2", {"freeze": "wte"}, marks=slow),
        pytest.param("mixtral", {"task": "anchored"}, marks=slow),
        pytest.param("qwen2", {"task": "anchored", "lora_rank": 2, "use_ema": True}, marks=slow),
    ],
)
def test_a_run_writes_what_its_exports_do(sample, tmp_path, architecture, keys):
    model, run = write_model(tmp_path / "model", architecture), tmp_path / "run"
    train(model=str(model), **QUICK, **keys, out=run)
    export_run(run, whole := tmp_path / "whole", merge="lora_rank" in keys)
    export_run(run, plain := tmp_path / "plain")
    is_chat, options = "task" in keys, ("--prompt", "Hi", "--max-new-tokens", 12)
    text = "user: Hi<end>assistant:" if is_chat else "Hi"
    expected = generated(whole / "ema" if "use_ema" in keys else whole, text)
    assert expected != generated(model, text)
    assert sample(run, *options) == sample(run / "checkpoint-2", *options) == expected
    assert sample(plain, *options, *["--no-chat"] * (not is_chat)) == expected


def test_text_comes_piece_by_piece_and_ends_at_any_end_token(model, tmp_path):
    def pieces(folder):
        shown = []
        trained = TrainedLanguageModel(str(folder), None, None, None)
        trained.write(Prompt("Hi", chat=False), Decoding(40), "cpu", shown.append)
        return shown

    assert len([piece for piece in pieces(model) if piece]) > 2
    folder = shutil.copytree(model, tmp_path / "model")
    GenerationConfig(eos_token_id=list(range(2, VOCABULARY))).save_pretrained(folder)
    assert len(pieces(folder)) == 3  # the prompt, one token, and the end


@slow
def test_a_run_on_bytes_writes_bytes(sample, tmp_path):
    write_config(tmp_path / "model")
    train(model=str(tmp_path / "model"), **QUICK, out=tmp_path / "run")
    text = sample(tmp_path / "run", "--prompt", "é a", "--temperature", 9, "--max-new-tokens", 50)
    assert text.startswith("é a") and 4 < len(text) <= 54


def test_wrong_options_are_refused_by_name(sample, model, tiny_folder, tmp_path):
    write_config(fresh := tmp_path / "fresh")
    short = write_model(tmp_path / "short", "gpt2")
    for arguments, message in (
        ((model,), "give --prompt"),
        ((model, "--prompt", "a", "--guidance", 2), "--guidance is for diffusion models"),
        (("dit-s/2", "--temperature", 1), "--temperature is for language models"),
        ((model, "--prompt", "a", "--no-chat", "--system", "b"), "--system is for a chat"),
        ((tiny_folder, "--prompt", "a", "--chat"), "no chat template"),
        ((tiny_folder, "--prompt", ""), "the prompt is empty"),
        ((model, "--prompt", "a", "--image", "a.png"), "sees no images"),
        ((model, "--prompt", "a", "--ema"), "kept no moving average"),
        ((model, "--prompt", "a", "--temperature", "inf"), "finite"),
        ((model, "--prompt", "a", "--temperature", 0, "--top-p", 0.5), "Keep one"),
        ((fresh, "--prompt", "a"), "has no weights"),
        ((short, "--prompt", "a b " * 64), "positions for 64"),
    ):
        assert message in sample(*arguments, status=2)


@slow
def test_real_models_answer_by_their_hub_names(sample, tmp_path):
    asked = "--prompt", "What is the capital of France?", "--max-new-tokens", 20
    assert "Paris" in sample("HuggingFaceTB/SmolLM2-135M-Instruct", *asked)
    model = shutil.copytree(
        snapshot_download(
            "HuggingFaceTB/SmolVLM-256M-Instruct",
            allow_patterns=["*.json", "*.txt", "model.safetensors"],
        ),
        tmp_path / "model",
        copy_function=os.symlink,
    )
    file = model / "preprocessor_config.json"
    one_tile = json.loads(file.read_text()) | {"do_image_splitting": False}
    file.unlink()
    file.write_text(json.dumps(one_tile))
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    asked = "--prompt", "What colour is this?", "--max-new-tokens", 12
    assert "red" in sample(model, *asked, "--image", tmp_path / "a.png").lower()
