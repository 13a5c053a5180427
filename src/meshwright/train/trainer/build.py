"""This module puts a task's model and optimizer on the mesh, by calling `distribute`."""

import warnings

import torch
from torch import nn

from meshwright.api.dist_model import DistModel
from meshwright.api.distribute import distribute
from meshwright.api.state.initialization import StartingWeights
from meshwright.checkpoint.hub import once_a_host
from meshwright.errors import CannotFitError, InputError, ShardLoadError
from meshwright.host import memory_bytes
from meshwright.job.process_mesh import ProcessMesh
from meshwright.runtime.optimizer_kinds import Optimizers
from meshwright.strategy import measuring_norm
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import Batch, TrainingTask
from meshwright.train.trainer.optimizer import make_optimizer


def build_run(
    task: TrainingTask, config: RunConfig, example: Batch, mesh: ProcessMesh, local_ranks: int
) -> tuple[DistModel, Optimizers | None]:
    """Weights go straight into shards. Where they cannot, each rank first holds the whole model."""

    def start(model: nn.Module, weights: StartingWeights) -> tuple[DistModel, Optimizers | None]:
        optimizer = make_optimizer(model, config) if config.training.do_train else None
        with warnings.catch_warnings(action="error", category=CannotFitError):
            run = distribute(
                model,
                optimizer,
                example,
                mesh,
                forward_fn=task.forward_fn,
                loss_fn=task.loss_fn,
                strategy=measuring_norm(config.strategy),
                mode=config.parallel.mode,
                weights=weights,
                hardware=config.parallel.hardware,
            )
        return run, optimizer

    torch.manual_seed(config.training.seed)
    model = task.meta_model()
    try:
        return start(model, task.starting_weights())
    except ShardLoadError as error:
        cause = str(error)
    with mesh.transport.failing_together():
        needed = (
            sum(weight.numel() for weight in model.parameters())
            * torch.float32.itemsize
            * local_ranks
        )
        if needed > memory_bytes():
            raise InputError(
                f"{cause} Or else each rank loads {config.model.name} whole, which takes "
                f"{needed / 2**30:.0f} GiB on this host, and it has {memory_bytes() / 2**30:.0f}."
            )
    model = once_a_host(task.whole_model, config.task_config.uses_hub(config), mesh.transport)
    return start(model, None)
