"""Supervised fine-tuning and DPO, against plain transformers on one conversation at a time."""

import copy
import json
import math
from datetime import date

import pytest
import torch
import torch.nn.functional as F
from support import chats
from support.chats import assistant, labelled, user, write_rows
from train.in_process import configured, logged, train, warned
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from meshwright.data.chat.template_files import template_source
from meshwright.data.samples import shuffled
from meshwright.errors import InputError
from meshwright.job.simulator import simulate
from meshwright.train.config_loader import as_toml, load_evaluation_config, load_run_config
from meshwright.train.events import Evaluated, Started
from meshwright.train.tasks.registry import open_task
from meshwright.train.tools.export import export_run
from meshwright.train.tools.generation import Prompt, TrainedLanguageModel
from meshwright.train.tools.planning import plan_run
from meshwright.train.trainer.build import build_run

CHATS, PAIRS = chats.conversations(7), chats.preferences(5)
LAYOUTS = [
    ({"dp": 2}, {"sharding_stage": 3}),
    ({"tp": 2}, {}),
    ({"pp": 2}, {"micro_batches": 2}),
    ({"cp": 2}, {}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its vocabulary is large enough for the head to run in chunks."""
    return chats.write_chat_model(tmp_path_factory.mktemp("chat"), vocab_size=1100)


@pytest.fixture
def keys(folder, tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", CHATS)
    return {"model": str(folder), "data": data, "seq_len": None, "out": tmp_path / "run"}


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def on_mesh(config, steps):
    """The losses and metrics of some steps, and the last one's gradients."""

    def script(mesh):
        run, _ = build_run(task, config, data.example, mesh, 1)
        found = [{"loss": run(data.batch(step)), **run.metrics} for step in range(1, steps + 1)]
        return found, run.full_gradients()

    data = (task := open_task(config)).read_data()
    return simulate(config.parallel.mesh, script)[0]


def assert_gradients(found, model, prefix=""):
    wanted = {prefix + name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("mesh", "options"), LAYOUTS)
def test_sft_has_the_loss_and_gradients_of_each_conversation_alone(keys, mesh, options, packing):
    model, tokenizer = plain(keys["model"])
    wanted = chats.sft_loss_alone(model, [labelled(tokenizer, row["messages"]) for row in CHATS])
    wanted.backward()
    config = configured(**keys, **options, mesh=mesh, batch_size=7, packing=packing)
    (found,), gradients = on_mesh(config, 1)
    torch.testing.assert_close(found["loss"], wanted, rtol=1e-6, atol=0)
    assert_gradients(gradients, model)
    rows = len(open_task(config).read_data().batch(1)["input_ids"])
    assert rows == (7 if not packing else 2 if options else 1)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("mesh", "options"), LAYOUTS)
def test_dpo_has_the_loss_and_gradients_of_each_answer_alone(keys, mesh, options, packing):
    """The first loss is log 2 whatever is computed, so the second is compared too."""
    model, tokenizer = plain(keys["model"])
    reference, wanted = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        margins = chats.dpo_margins_alone(model, reference, tokenizer, PAIRS, 0.3)
        wanted.append(-F.logsigmoid(margins).mean())
        wanted[-1].backward()
        optimizer.step()
    keys |= {"data": write_rows(keys["data"], PAIRS), "lr": 1e-4, "adam_epsilon": 1e-3, "beta": 0.3}
    config = configured(**keys, **options, mesh=mesh, batch_size=5, packing=packing)
    found, gradients = on_mesh(config, 2)
    assert [float(each["loss"]) for each in found] == pytest.approx(
        torch.stack(wanted).tolist(), abs=2e-5
    )
    assert float(found[1]["reward_margin"]) == pytest.approx(margins.mean().item(), abs=5e-5)
    assert found[1]["reward_accuracy"] == (margins > 0).float().mean()
    wanted = {f"policy.{name}": weight.grad for name, weight in model.named_parameters()}
    for name, gradient in wanted.items():
        assert (gradients.pop(name) - gradient).norm() < 1e-4 * gradient.norm(), name
    assert not gradients


def test_dropout_draws_the_same_masks_on_every_mesh_and_rows_are_still_packed(keys, tmp_path):
    keys["model"] = str(chats.write_chat_model(tmp_path / "m", attention_dropout=0.3))
    configs = [configured(**keys, batch_size=7, mesh={"dp": size}) for size in (1, 2)]
    torch.testing.assert_close(*(on_mesh(config, 1) for config in configs))
    assert len(open_task(configs[1]).read_data().batch(1)["input_ids"]) < 7


@pytest.mark.own_captures
def test_epochs_take_each_example_once_and_resume_on_another_mesh(keys, workers, tmp_path):
    keys |= {"batch_size": 3, "lr_schedule": "cosine", "save_every": 2, "keep_checkpoints": 0}
    train(**keys, epochs=2)
    run, tokenizer = keys["out"], plain(keys["model"])[1]
    counts = [int((labelled(tokenizer, row["messages"])[1] != -100).sum()) for row in CHATS]
    orders = [[counts[index] for index in shuffled(7, 0, epoch)] for epoch in (0, 1)]
    wanted = [sum(order[first : first + 3]) for order in orders for first in (0, 3, 6)]
    assert logged(run, "counted_tokens") == wanted
    assert logged(run, "epoch")[2::3] == [1, 2] and logged(run, "lr")[-1] == 0
    unbroken = logged(run)
    for step in 4, 6:
        (run / f"checkpoint-{step}/checkpoint.json").unlink()
    train(workers, file=run, mesh={"dp": 2})
    assert (
        logged(run) == pytest.approx(unbroken, rel=1e-5) and logged(run, "counted_tokens") == wanted
    )


def test_one_epoch_is_the_default_and_the_later_of_steps_and_epochs_holds(keys, tmp_path):
    def steps(config):
        return open_task(config).workload().steps

    assert steps(configured(**keys)) == 2 and steps(configured(**keys, epochs=1.5)) == 3
    (file := tmp_path / "a.toml").write_text(as_toml(configured(**keys, steps=100)))
    assert steps(configured(file)) == 100 and steps(configured(file, epochs=2)) == 4
    with pytest.raises(InputError, match="epochs and steps are both given"):
        configured(**keys, epochs=1, steps=1)
    with pytest.raises(InputError, match="epochs is for the tasks sft and dpo"):
        configured(model=keys["model"], epochs=1)


@pytest.mark.parametrize(
    ("row", "more", "task"),
    [
        (CHATS[0], {}, "sft"),
        ({"instruction": "a", "output": "b"}, {}, "sft"),
        (CHATS[0] | PAIRS[0], {}, "dpo"),
        (CHATS[0] | PAIRS[0], {"task": "sft"}, "sft"),
        (
            {"prompt": "a", "completion": "b"},
            {"text_key": "completion", "seq_len": 2},
            "pretraining",
        ),
        ({"instruction": "a", "output": "b", "text": "ab"}, {"seq_len": 2}, "pretraining"),
    ],
)
def test_the_columns_choose_the_task(keys, row, more, task):
    write_rows(keys["data"], [row])
    assert configured(**keys | more).training.task == task


def test_dpo_has_a_learning_rate_of_its_own_that_a_saved_config_does_not_undo(keys, tmp_path):
    write_rows(keys["data"], PAIRS)
    assert load_run_config(None, keys).optimizer.lr == 5e-6
    (file := tmp_path / "a.toml").write_text(as_toml(configured(**keys, lr=1e-4)))
    assert configured(file).optimizer.lr == 1e-4


def test_the_start_shows_an_example_and_the_counts(keys):
    write_rows(keys["data"], [{"messages": [user("Hi\x1b"), assistant("Yo")]}] * 3)
    assert open_task(configured(**keys, batch_size=2)).read_data().summary.splitlines() == [
        "3 examples of 78 tokens, of which 9 count in the loss; the longest has 26",
        "2 steps of 2 examples, 2 to an epoch; packed, with 11.4% padding",
        "the tokens between [[ and ]] count:",
        r"first: <|im_start|>user\nHi\x1b<|im_end|>\n<|im_start|>assistant\n[[Yo<|im_end|>]]\n",
    ]


def test_a_shorter_length_says_what_it_cuts_and_drops(keys):
    sizes = (1, 1), (1, 30), (30, 1)
    write_rows(keys["data"], [{"messages": [user("a" * a), assistant("b" * b)]} for a, b in sizes])
    events = train(**keys | {"seq_len": 30})
    assert "2 of the 3 examples" in warned(events) and "1 are cut, and 1 are left" in warned(events)
    assert logged(keys["out"], "counted_tokens") == [2 + 10]
    with pytest.raises(InputError, match=r"leaves no answer.*line 2, has 52 tokens"):
        train(**keys | {"seq_len": 5})


def test_an_example_past_the_table_of_positions_is_refused_until_it_is_cut(keys, tmp_path):
    model = chats.write_chat_model(tmp_path / "m", "gpt2", max_position_embeddings=64)
    with pytest.raises(InputError, match=r"line \d, has \d+ tokens.*Give --seq-len 64"):
        train(**keys | {"model": str(model)})
    train(**keys | {"model": str(model), "seq_len": 64})
    assert len(logged(keys["out"])) == 2


def test_a_bad_last_row_stops_the_run_before_its_first_step(keys):
    write_rows(keys["data"], [*CHATS, {"messages": [user("a"), assistant("\ud800")]}])
    with pytest.raises(InputError, match=r"chats.jsonl, line 8, holds half of a surrogate"):
        train(**keys)
    assert not keys["out"].exists()


def test_a_model_that_leaks_is_padded_and_says_so(keys, tmp_path):
    kinds = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    sizes = {
        f"linear_{key}": 4
        for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    }
    keys["model"] = str(chats.write_chat_model(tmp_path / "m", "qwen3_next", **kinds, **sizes))
    with pytest.warns(
        UserWarning, match="padded, and not packed: in this model, a sequence affects"
    ):
        batch = open_task(configured(**keys)).read_data().batch(1)
    assert batch.keys() == {"input_ids", "attention_mask", "targets"}


def test_text_is_trained_as_it_stands_with_the_end_of_text(keys):
    write_rows(keys["data"], [{"prompt": "1+1=", "completion": "2"}])
    batch, tokenizer = open_task(configured(**keys)).read_data().batch(1), plain(keys["model"])[1]
    assert tokenizer.decode(batch["input_ids"][0]) == "1+1=2</s>" + "<pad>" * 2
    assert (
        tokenizer.decode(batch["targets"][0, 3:5]) == "2</s>" and (batch["targets"] >= 0).sum() == 2
    )


def test_evaluation_weighs_by_counted_tokens_in_a_run_and_by_itself(keys, tmp_path):
    rows = chats.conversations(5, seed=1)
    model, tokenizer = plain(keys["model"])
    wanted = chats.sft_loss_alone(model, [labelled(tokenizer, row["messages"]) for row in rows])
    other = write_rows(tmp_path / "other.jsonl", rows)
    first, last = (e for e in train(**keys, eval_data=other) if isinstance(e, Evaluated))
    assert first.loss == pytest.approx(wanted.item(), rel=1e-6) and last.loss < first.loss
    for more in {}, {"data": other, "eval_batch_size": 2}:
        events = train(file=keys["out"], load=load_evaluation_config, **more)
        assert (events[-1].loss, events[-1].tokens) == (pytest.approx(last.loss), last.tokens)


def test_held_out_examples_are_not_trained_on(keys):
    events = train(**keys | {"data": write_rows(keys["data"], PAIRS)}, held_out=0.4)
    assert next(e for e in events if isinstance(e, Started)).data.startswith("3 pairs")
    first = next(e for e in events if isinstance(e, Evaluated))
    assert (first.loss, first.perplexity) == (pytest.approx(math.log(2)), None)
    assert logged(keys["out"], "reward_accuracy") == logged(keys["out"], "reward_margin") == [0]
    assert len(logged(keys["out"], "reward_margin", "evaluations.jsonl")) == 2


def test_a_given_template_is_trained_with_and_exported(keys, tmp_path):
    keys["model"] = str(chats.write_chat_model(tmp_path / "base", template=None))
    with pytest.raises(InputError, match=r"no chat template\. Give --chat-template"):
        train(**keys)
    train(**keys, chat_template="chatml")
    export_run(keys["out"], tmp_path / "out")
    text = plain(tmp_path / "out")[1].apply_chat_template([user("a")], tokenize=False)
    assert text == "<|im_start|>user\na<|im_end|>\n"
    stops = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert stops == [257, 259]


def test_a_run_resumes_with_the_template_and_the_date_that_it_began_with(keys, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{{ strftime_now('%F') }}" + chats.TEMPLATE)
    keys |= {"chat_template": str(file)}
    assert configured(**keys).task_config.template_date == date.today()
    train(**keys, template_date="2020-02-03", steps=1)
    train(**keys, steps=2)
    file.write_text("The run has its own copy.")
    events = train(file=keys["out"], steps=3)
    assert "2020-02-03" in next(e for e in events if isinstance(e, Started)).data
    assert len(logged(keys["out"])) == 3


def test_the_plan_is_for_the_largest_step_and_its_total_for_the_mean(keys):
    config = configured(**keys, batch_size=2, epochs=2, hardware="h100", compile=True)
    data, found = open_task(config).read_data(), plan_run(config)
    sizes = [data.batch(step)["input_ids"].numel() for step in range(1, 9)]
    assert data.example["input_ids"].numel() == max(sizes) and found.length.steps == 8
    assert found.length.share == pytest.approx(sum(sizes) / 8 / max(sizes))
    compiled = found.search.predictions[0].peak_memory_bytes
    assert found.config.strategy.compile and compiled < found.uncompiled.peak_memory_bytes


def test_text_begins_as_the_tokenizer_begins_it(keys, tmp_path):
    """SentencePiece puts a space before the first word, unless a special token stands there."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "H", "i", "o"]
    tokenizer = LlamaTokenizer({each: id for id, each in enumerate(pieces)}, [], add_bos_token=True)
    tokenizer.save_pretrained(folder := tmp_path / "tokenizer")
    write_rows(keys["data"], [{"prompt": "Hi", "completion": " o"}])
    batch = open_task(configured(**keys, tokenizer=str(folder))).read_data().batch(1)
    assert (
        batch["input_ids"][0, :7].tolist()
        == [*tokenizer("Hi o").input_ids, 2]
        == [1, 3, 4, 5, 3, 6, 2]
    )
    source = template_source(tokenizer, None, "chatml")
    assert tokenizer.apply_chat_template([user("Hi")], chat_template=source).input_ids[0] == 1


def test_each_run_warns_of_reasoning_that_the_template_leaves_out(keys):
    turns = [user("a"), assistant("b", reasoning_content="why"), user("c"), assistant("d")]
    write_rows(keys["data"], [CHATS[0], {"messages": turns}])
    for _ in "tokenized", "cached":
        with pytest.warns(UserWarning, match=r"in 1 examples, the first at .*line 2, the chat"):
            open_task(configured(**keys)).read_data()


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_an_adapter_trained_with_another_template_stops_where_that_ends_a_turn(
    keys, tmp_path, task
):
    turns = {"prompt": "Hi", "completion" if task == "sft" else "chosen": "ok", "rejected": "no"}
    write_rows(keys["data"], [turns])
    train(**keys, chat_template="chatml", lora_rank=4, steps=1)
    export_run(keys["out"], tmp_path / "adapter")
    for name in keys["out"], tmp_path / "adapter":
        model = TrainedLanguageModel(str(name), None, None, None)
        assert model._inputs(Prompt("Hi"))[1]
        assert 259 in model._model(torch.float32).generation_config.eos_token_id
    with pytest.raises(InputError, match=f"run of the task {task}.*meshwright export"):
        configured(keys["out"], load_evaluation_config, task="dpo" if task == "sft" else "sft")
