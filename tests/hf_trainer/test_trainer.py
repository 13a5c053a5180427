"""`MeshTrainer` against the stock `transformers.Trainer` on one device."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_tensors_match
from support.trainers import ARGUMENTS, assert_same_training, on_mesh, rows, trained, weights_of
from support.zoo import VOCABULARY, tiny_model
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)

import meshwright as mw

slow = pytest.mark.slow


def collate(examples):
    padded = nn.utils.rnn.pad_sequence([torch.tensor(e["input_ids"]) for e in examples], True)
    mask = (padded != 0).long()
    return {
        "input_ids": padded,
        "attention_mask": mask,
        "labels": padded.masked_fill(mask == 0, -100),
    }


def mean_log_probability(prediction):
    logits, labels = map(torch.tensor, prediction)
    return {"first": -F.cross_entropy(logits[:, 0], labels[:, 1]).item(), "rows": len(labels)}


def language(make, folder, model=None, **arguments):
    return make(
        model=model or tiny_model(tie_word_embeddings=True),
        args=TrainingArguments(folder, **ARGUMENTS | arguments),
        data_collator=collate,
        train_dataset=[{"input_ids": ids} for ids in rows(14, VOCABULARY)],
        eval_dataset=[{"input_ids": ids} for ids in rows(5, VOCABULARY, seed=1)],
        compute_metrics=mean_log_probability,
    )


class Classifier(nn.Module):
    """It takes no `num_items_in_batch`, so the stock class averages the batches' losses."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, labels=None):
        logits = self.layers[1](self.dropout(self.layers[0](x).tanh()))
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return {**loss, "logits": logits}


def points(count, seed=0):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return [{"x": each, "labels": int(each.argmax())} for each in x]


def small(make, folder, options=None, **arguments):
    given = {
        "model": Classifier(),
        "train_dataset": points(14),
        "eval_dataset": points(5, seed=1),
        "compute_metrics": lambda p: {"sum": float(p.predictions.sum() + p.label_ids.sum())},
    }
    return make(args=TrainingArguments(folder, **ARGUMENTS | arguments), **given | (options or {}))


EVERYTHING = {
    "num_train_epochs": 2,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "eval_on_start": True,
    "save_strategy": "steps",
    "save_steps": 2,
    "seed": 7,
}


def in_job(workers, sizes, script):
    return workers(int(np.prod(list(sizes.values())))).run(script)


@pytest.mark.parametrize(
    ("build", "sizes", "options"),
    [
        (small, {"dp": 2}, {"sharding_stage": 1}),
        pytest.param(small, {"pp": 2}, {"mode": "dynamic", "micro_batches": 2}, marks=slow),
        pytest.param(language, {"dp": 2}, {"sharding_stage": 3}, marks=slow),
        pytest.param(language, {"tp": 2}, {}, marks=slow),
        pytest.param(language, {"pp": 2}, {"micro_batches": 2}, marks=slow),
        pytest.param(language, {"tp": 2}, {"mode": "dynamic"}, marks=slow),
    ],
    ids=lambda item: getattr(item, "__name__", str(item)),
)
def test_a_mesh_logs_evaluates_and_trains_as_the_stock_class(
    workers, tmp_path, build, sizes, options
):
    """The second epoch is then trained again from a checkpoint, on another mesh."""

    def script():
        return trained(build(on_mesh(Trainer, sizes, **options), tmp_path / "mesh", **EVERYTHING))

    expected = trained(build(Trainer, tmp_path / "stock", **EVERYTHING))
    for actual in in_job(workers, sizes, script):
        assert_same_training(actual, expected)

    def resumed(make, name):
        trainer = build(make, tmp_path / f"{name}-again", **EVERYTHING)
        return trained(trainer, resume_from_checkpoint=str(tmp_path / name / "checkpoint-4"))

    again = resumed(on_mesh(Trainer), "mesh")
    assert_same_training(again, resumed(Trainer, "stock"))
    assert_tensors_match(again["weights"], expected["weights"])


def both(build, tmp_path, stock=Trainer, mode="static", **arguments):
    ours = build(on_mesh(stock, mode=mode), tmp_path / "mesh", **arguments)
    actual = trained(ours)
    theirs = build(stock, tmp_path / "stock", **arguments)
    assert_same_training(actual, trained(theirs))
    return ours, theirs


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_grad_norm": 0.0, "optim": "sgd", "label_smoothing_factor": 0.0, "data_seed": 3},
        {"optim": "adafactor", "dataloader_drop_last": True, "gradient_accumulation_steps": 3},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 1},
    ],
    ids=lambda arguments: "-".join(map(str, arguments.values())),
)
@pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")
def test_further_arguments_are_carried_out(tmp_path, arguments):
    both(small, tmp_path, **arguments)


@slow
def test_a_language_model_with_smoothing_and_checkpointing_is_saved_as_transformers_saves_it(
    tmp_path,
):
    ours, theirs = both(
        language,
        tmp_path,
        activation_checkpointing=True,
        label_smoothing_factor=0.1,
        include_num_input_tokens_seen="non_padding",
        train_sampling_strategy="group_by_length",
    )
    assert ours.run.serial_main_program().count("= attention(") == 4  # each layer's, twice
    ours.save_model(tmp_path / "saved")
    ours.save_model(tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_tensors_match(loaded.state_dict(), theirs.model.state_dict())


class Logging(Trainer):
    """A loss of its own, with the usual ways to report on it."""

    total = 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        penalty = outputs["logits"].square().mean()
        if (zeros := (inputs["labels"] < 4).sum().item()) > 1:
            self.total += 2 * penalty.item() / zeros
            loss = loss * zeros
        self.log({"penalty": round(penalty.item(), 9), "total": self.total})
        loss = loss + penalty * (1 + self.state.global_step)
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, {**inputs, "x": inputs["x"] * 2}, num_items_in_batch)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_subclass_keeps_its_loss_its_step_and_its_logs(tmp_path, mode):
    ours, theirs = both(small, tmp_path, Logging, mode)
    assert type(ours.total) is float and ours.total == pytest.approx(theirs.total)


@pytest.mark.cuda
def test_on_a_gpu(tmp_path):
    arguments = {**EVERYTHING, "num_train_epochs": 1, "optim": "adamw_torch"}
    expected = trained(small(Logging, tmp_path / "stock", **arguments))
    trainer = small(on_mesh(Logging), tmp_path / "mesh", **arguments, use_cpu=False)
    assert_same_training(trained(trainer), expected)
    assert next(trainer.model.parameters()).is_cuda


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(points(14))


def with_own_optimizer():
    optimizer = torch.optim.SGD((model := Classifier()).parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": model, "optimizers": (optimizer, scheduler)}


def summed_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs["logits"], labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"train_dataset": Stream(), "eval_dataset": Stream()},
        with_own_optimizer,
        lambda: {
            "compute_loss_func": summed_loss,
            "preprocess_logits_for_metrics": lambda x, _: -x,
        },
        pytest.param(lambda: {"model": None, "model_init": lambda: Classifier()}, marks=slow),
    ],
    ids=["streams", "own optimizer", "own functions", "model_init"],
)
def test_what_the_trainer_is_made_with_is_used(tmp_path, options):
    def build(make, folder):
        return small(make, folder, options(), max_steps=4, eval_strategy="steps", eval_steps=4)

    both(build, tmp_path)


@slow
def test_a_model_on_the_meta_device_trains_and_resumes(tmp_path, tiny_folder):
    def on_meta(**options):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_folder))
        strategy = mw.Strategy(compile=False)
        make = partial(mw.MeshTrainer, mesh=mw.init_mesh(), strategy=strategy, weights=tiny_folder)
        return trained(language(make, tmp_path / "mesh", model, **saving), **options)

    saving = {"save_strategy": "steps", "save_steps": 1}
    whole = AutoModelForCausalLM.from_pretrained(tiny_folder)
    expected = trained(language(Trainer, tmp_path / "stock", whole, **saving))
    assert_same_training(on_meta(), expected)
    again = on_meta(resume_from_checkpoint=str(tmp_path / "mesh" / "checkpoint-1"))
    assert_tensors_match(again["weights"], expected["weights"])


@slow
def test_loader_workers_draw_the_same_numbers_on_every_rank(workers, tmp_path):
    def noisy(examples):
        batch = default_data_collator(examples)
        return {**batch, "x": batch["x"] + torch.randn_like(batch["x"])}

    def build(make):
        forking = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
        return trained(small(make, tmp_path, {"data_collator": noisy}, **forking))

    for actual in workers(2).run(lambda: build(on_mesh(Trainer, {"dp": 2}))):
        assert_same_training(actual, build(Trainer))


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
    arguments |= {"save_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    for only_model in (False, True):
        folder = tmp_path / str(only_model)
        ours, _ = both(small, folder, **arguments, save_only_model=only_model, learning_rate=0.01)
        assert ours.state.best_global_step < ours.state.global_step


def test_predicting_before_and_after_training_and_training_twice(tmp_path):
    def story(make):
        trainer, unlabelled = small(make, tmp_path), [{"x": p["x"]} for p in points(5)]
        found = [trainer.predict(unlabelled).predictions]
        trainer.model.layers[0].bias.requires_grad_(False)
        trainer.args.learning_rate = 0.01
        trainer.train(), trainer.train()
        found += trainer.predict(points(5))[:2]
        alone = small(make, tmp_path, {"train_dataset": None})
        found += alone.predict(unlabelled).predictions, alone.evaluate()["eval_loss"]
        return found, weights_of(trainer)

    (ours, our_weights), (theirs, their_weights) = story(on_mesh(Trainer)), story(Trainer)
    torch.testing.assert_close(ours, theirs)
    assert_tensors_match(our_weights, their_weights)


def test_a_checkpoint_of_the_stock_class_resumes_on_a_mesh(tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 1}
    expected = trained(small(Trainer, tmp_path, **arguments))
    trainer = small(on_mesh(Trainer), tmp_path / "mesh")
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_tensors_match(weights_of(trainer), expected["weights"])


def test_dropout_follows_the_seed_and_goes_on_after_resuming(tmp_path):
    def weights(seed, **options):
        arguments = {"save_strategy": "steps", "save_steps": 1, "seed": seed, "data_seed": 0}
        model = {"model": Classifier(dropout=0.5)}
        trainer = small(on_mesh(Trainer), tmp_path / str(seed), model, **arguments)
        return trained(trainer, **options)["weights"]["layers.0.weight"]

    first = weights(1)
    assert torch.equal(first, weights(1, resume_from_checkpoint=str(tmp_path / "1/checkpoint-1")))
    assert not torch.equal(first, weights(2))


def test_bf16_is_as_close_to_fp32_as_the_stock_classs(tmp_path):
    def first_gradients(make, **arguments):
        found = trained(small(make, tmp_path, max_steps=1, **arguments))["gradients"][0]
        return torch.cat([gradient.flatten() for gradient in found.values()])

    exact, theirs = first_gradients(Trainer), first_gradients(Trainer, bf16=True)
    ours = first_gradients(on_mesh(Trainer), bf16=True)
    assert 1e-4 * exact.norm() < (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_step_that_overflows_in_fp16_leaves_the_scheduler_where_it_was(tmp_path):
    make = on_mesh(Trainer, precision="fp16", loss_scale=2.0**19)
    trainer = small(make, tmp_path, fp16=True, max_steps=6)
    trainer.train()
    assert 0 < trainer.run.steps == trainer.lr_scheduler.last_epoch < trainer.state.global_step


@pytest.mark.parametrize(
    "arguments",
    [
        {"auto_find_batch_size": True},
        {"bf16_full_eval": True},
        {"ddp_bucket_cap_mb": 10},
        {"optim": "adalomo"},
        {"save_on_each_node": True},
        {"torch_compile_backend": "eager"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_argument_that_is_not_carried_out_is_refused_by_name(tmp_path, arguments):
    with pytest.raises(mw.InputError, match=f"{next(iter(arguments))}=.* is not carried out"):
        small(on_mesh(Trainer), tmp_path, **arguments)


def test_a_strategy_may_not_contradict_the_arguments(tmp_path):
    with pytest.raises(mw.InputError, match="max_grad_norm"):
        small(on_mesh(Trainer, clip_grad_norm=1.0), tmp_path)
    with pytest.raises(mw.InputError, match="bf16=True"):
        small(on_mesh(Trainer, precision="bf16"), tmp_path)


def test_code_that_would_miss_the_gradients_is_refused(tmp_path):
    class Masking:
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if (gradient := model.layers[0].bias.grad) is not None:
                gradient.zero_()
            return loss

    class Stepping(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            self.optimizer.step()
            return loss

    options = {"mesh": mw.init_mesh(), "strategy": mw.Strategy(compile=False)}
    later = type("Own", (Masking, Trainer), {})
    for bases in ((Masking, mw.MeshTrainer), (mw.MeshTrainer, later), (mw.MeshTrainer, Stepping)):
        trainer = small(partial(type("Mine", bases, {}), **options), tmp_path)
        with pytest.raises(mw.InputError, match="on_pre_optimizer_step"):
            trainer.train()
        torch.testing.assert_close(weights_of(trainer), Classifier().state_dict(), rtol=0, atol=0)


def test_a_callback_may_change_the_gradients_and_the_clipping_and_stop_the_run(tmp_path):
    class Meddling(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.layers[0].weight.grad.mul_(0.5)
            args.max_grad_norm /= 2

        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    def build(make, folder):
        return small(make, folder, {"callbacks": [Meddling()]}, optim="sgd", max_steps=6)

    ours, _ = both(build, tmp_path)
    ours.save_state()
    assert json.loads((tmp_path / "mesh" / "trainer_state.json").read_text())["global_step"] > 1
