"""Conversations with images, for a tiny LLaVA with a real processor."""

import base64

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from support import chats
from support.chats import assistant, user
from support.multimodal import PATCH, SIDE
from support.zoo import built, tiny_config
from train.in_process import configured, logged, train, warned
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaProcessor,
)

from meshwright.errors import InputError
from meshwright.job.simulator import simulate
from meshwright.train.tasks.registry import open_task
from meshwright.train.tools.generation import Prompt, TrainedLanguageModel
from meshwright.train.trainer.build import build_run

TEMPLATE = chats.TEMPLATE.replace(
    "{{ m.role + '\n' + m.content }}",
    "{{ m.role + '\n' }}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}",
)
ROWS = [
    {"messages": [user("<image>What?"), assistant("A fox.")], "images": ["0.png"]},
    {"messages": [user("No image"), assistant("None.")]},
    {"messages": [user("<image> or <image>"), assistant("Both")], "images": ["1.png", "2.png"]},
    {"messages": [user("Hi"), assistant("Hi"), user("<image>"), assistant("Hi")], "image": "2.png"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    tokenizer = chats.chat_tokenizer(None, (chats.START, chats.END, "<image>"))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    vision = CLIPVisionConfig(image_size=SIDE, patch_size=PATCH, num_hidden_layers=2, **sizes)
    text = tiny_config("llama", vocab_size=261, max_position_embeddings=512)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=260)
    built(config, 0, AutoModelForImageTextToText).save_pretrained(folder)
    pixels = CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = LlavaProcessor(pixels, tokenizer, PATCH, chat_template=TEMPLATE, **options)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture
def keys(folder, tmp_path):
    for index in range(3):
        pixels = np.random.default_rng(index).integers(256, size=(20, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    data = chats.write_rows(tmp_path / "data.jsonl", ROWS)
    return {"model": str(folder), "data": data, "seq_len": None, "out": tmp_path / "run"}


def loss_alone(model, processor, place):
    total = count = 0
    for row in ROWS:
        wide = [
            m | {"content": m["content"].replace("<image>", "<image>" * 16)}
            for m in row["messages"]
        ]
        ids, labels = chats.labelled(processor.tokenizer, wide)
        files = row.get("images") or [row[key] for key in row.keys() & {"image"}]
        opened = [Image.open(place / name) for name in files]
        inputs = processor.image_processor(opened, return_tensors="pt") if opened else {}
        total += chats.summed_loss(model, ids, labels, **inputs)
        count += (labels != -100).sum()
    return total / count


@pytest.mark.filterwarnings("ignore:the examples are padded")
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"dp": 2}, {}),
        pytest.param({"tp": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"pp": 2}, {"micro_batches": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_gradients_are_those_of_each_conversation_alone(keys, mesh, options):
    model = AutoModelForImageTextToText.from_pretrained(keys["model"])
    wanted = loss_alone(model, AutoProcessor.from_pretrained(keys["model"]), keys["data"].parent)
    wanted.backward()
    data = (task := open_task(config := configured(**keys, **options, mesh=mesh))).read_data()

    def script(mesh):
        run, _ = build_run(task, config, data.example, mesh, 1)
        return run(data.batch(1)), run.full_gradients()

    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(simulate(mesh, script)[0], (wanted, gradients), rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore:the examples are padded")
def test_an_image_may_be_a_path_a_data_url_or_bytes_in_a_table(keys, tmp_path):
    def batch(data):
        return open_task(configured(**keys | {"data": data})).read_data().batch(1)

    content = (tmp_path / "0.png").read_bytes()
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    table = pyarrow.Table.from_pylist([ROWS[0] | {"images": [{"bytes": content, "path": None}]}])
    parquet.write_table(table, tmp_path / "a.parquet")
    wanted = batch(chats.write_rows(keys["data"], ROWS[:1]))
    torch.testing.assert_close(batch(tmp_path / "a.parquet"), wanted)
    inline = chats.write_rows(tmp_path / "b.jsonl", [ROWS[0] | {"images": [url]}])
    torch.testing.assert_close(batch(inline), wanted)


def test_preferences_may_have_images_and_a_changed_image_is_other_data(keys, tmp_path):
    rows = [
        {"prompt": "See", "chosen": "Yes", "rejected": "No", "image": f"{i}.png"} for i in (0, 1)
    ]
    chats.write_rows(keys["data"], rows)
    assert "not packed: the data has images" in warned(train(**keys, steps=2))
    assert logged(keys["out"], "reward_accuracy") == [0, 1]
    (tmp_path / "0.png").write_bytes((tmp_path / "2.png").read_bytes())
    with pytest.raises(InputError, match="holds a different run"):
        train(**keys, steps=3)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("none.png", "No such file"),
        ("data.jsonl", "damaged, or no image"),
        ("https://example.invalid/a.png", "Download it"),
    ],
)
def test_a_bad_image_is_named_by_its_row(keys, image, cause):
    chats.write_rows(keys["data"], [ROWS[1], ROWS[0] | {"images": [image]}])
    with pytest.raises(InputError, match=f"line 2, has .*{cause}"):
        train(**keys)


def test_images_are_never_cut_or_given_to_a_model_of_text(keys, tmp_path):
    with pytest.raises(InputError, match="cuts an example with images"):
        train(**keys | {"seq_len": 50})
    with pytest.raises(InputError, match="line 1, has an image, and the model reads only text"):
        train(**keys | {"model": str(chats.write_chat_model(tmp_path / "text"))})


def test_a_placeholder_needs_an_image_and_an_image_a_template_with_a_place_for_it(keys):
    with pytest.raises(InputError, match=r"line 1, .*template of a vision-language model"):
        train(**keys, chat_template="chatml")
    chats.write_rows(keys["data"], [ROWS[0], ROWS[0] | {"images": []}])
    with pytest.raises(InputError, match="line 2, has the placeholder <image>, and no image"):
        train(**keys)


def test_a_prompt_reaches_a_template_for_strings_as_a_string(keys):
    chats.write_rows(keys["data"], ROWS[1:2])
    train(**keys, chat_template="chatml")
    inputs, _ = TrainedLanguageModel(str(keys["out"]), None, None, None)._inputs(Prompt("Hi"))
    text = AutoProcessor.from_pretrained(keys["model"]).decode(inputs["input_ids"][0])
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
