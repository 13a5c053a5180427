"""Training with a stock trainer class, and with `MeshTrainer` in front of it."""

import math
import os
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

import meshwright as mw
from support.compare import assert_tensors_match

ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 3,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-6,  # or a gradient that is all rounding moves a weight by a whole step
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
_TIMES = ("runtime", "per_second", "preparation_time")


def without_telemetry():
    """TRL reports each trainer that is made to the hub, unless it runs in CI."""
    return mock.patch.dict(os.environ, CI="1")


class Watcher(TrainerCallback):
    """It notes the events, and the gradients that each update gets."""

    def __init__(self):
        self.events, self.gradients = [], []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        named = model.named_parameters()
        self.gradients.append({n: p.grad.clone() for n, p in named if p.grad is not None})

    def _note(self, args, state, control, **_):
        self.events.append((state.global_step, control.should_save, control.should_evaluate))

    on_step_begin = on_substep_end = on_step_end = on_epoch_end = on_evaluate = on_save = _note


def on_mesh(stock, sizes=None, mode="static", **strategy):
    """Makes trainers as `stock` does. Call it inside the job."""
    kind = type("OnMesh", (mw.MeshTrainer, stock), {})
    mesh, strategy = mw.init_mesh(**sizes or {}), mw.Strategy(**{"compile": False, **strategy})
    return lambda **options: kind(mesh=mesh, strategy=strategy, mode=mode, **options)


def weights_of(trainer):
    run = getattr(trainer, "run", None)
    return run.full_state_dict() if run else trainer.model.state_dict()


def trained(trainer, **options):
    trainer.add_callback(watcher := Watcher())
    trainer.train(**options)
    return {
        "logs": [
            {key: value for key, value in entry.items() if not key.endswith(_TIMES)}
            for entry in trainer.state.log_history
        ],
        "events": watcher.events,
        "gradients": watcher.gradients,
        "weights": weights_of(trainer),
    }


def assert_same_training(actual, expected):
    assert len(actual["logs"]) == len(expected["logs"]) and expected["gradients"]
    for ours, theirs in zip(actual["logs"], expected["logs"]):
        assert list(map(type, ours.values())) == list(map(type, theirs.values()))
        assert ours == pytest.approx(theirs, rel=1e-5) and all(map(math.isfinite, ours.values()))
    assert actual["events"] == expected["events"]
    for ours, theirs in zip(actual["gradients"], expected["gradients"], strict=True):
        assert_tensors_match(ours, theirs)
    assert_tensors_match(actual["weights"], expected["weights"])


def rows(count, vocabulary, seed=0):
    """Token lists of different lengths."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 16, (count,), generator=generator).tolist()
    return [torch.randint(3, vocabulary, (n,), generator=generator).tolist() for n in lengths]
