"""A small task whose loss reads a reference model, and a task's run beside plain PyTorch."""

import torch
from support.compare import Record, on_one_device

from meshwright.job.simulator import simulate
from meshwright.train.tasks.pretraining import Pretraining, PretrainingConfig
from meshwright.train.tasks.registry import TaskClasses, open_task
from meshwright.train.trainer.build import build_run
from meshwright.train.trainer.optimizer import make_optimizer


def anchored_loss(model, batch):
    """Its second term is zero for as long as the two models are equal."""
    output = model.policy(**batch)
    with torch.no_grad():
        before = model.reference(input_ids=batch["input_ids"]).logits
    return output.loss + (output.logits - before).square().mean()


class Anchored(Pretraining):
    has_reference = takes_images = True

    def __init__(self, config):
        super().__init__(config)
        self.forward_fn = anchored_loss


ANCHORED = TaskClasses(PretrainingConfig, Anchored)


def batches_of(config):
    return [open_task(config).random_batch(4, seed) for seed in range(3)]


def on_simulated_ranks(config, sizes):
    """Each rank's record of the run that the trainer builds. `seen` has its starting weights."""
    batches, tasks = batches_of(config), [open_task(config) for _ in range(8)]

    def script(mesh):
        run, _ = build_run(tasks[mesh.rank], config, batches[0], mesh, 1)
        record = Record(seen=run.full_state_dict())
        for batch in batches:
            record.losses.append(run(batch).item())
            record.norms.append(run.grad_norm.item())
            record.gradients.append(run.full_gradients())
        record.weights = run.full_state_dict()
        return record

    return simulate(sizes, script)


def alone(config, model):
    return on_one_device(
        lambda: model,
        batches_of(config),
        lambda model: make_optimizer(model, config),
        forward_fn=open_task(config).forward_fn,
    )
