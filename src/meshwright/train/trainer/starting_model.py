"""Identifies the weights that a run began from, in which its frozen ones can be found again."""

import os

import numpy as np

from meshwright.api.dist_model import DistModel
from meshwright.checkpoint.index import Omitted
from meshwright.checkpoint.pretrained import find_weight_files, weights_checksum
from meshwright.comm.transport import Transport
from meshwright.data.cache import Arrays, cached
from meshwright.train.tasks.base import TrainingTask


def starting_checksum(location: str) -> int:
    """It reads up to 1 GiB, so the result is cached for as long as the files stay unchanged."""

    def compute() -> Arrays:
        return [np.array([weights_checksum(location)])]

    return int(cached("weights", location, compute, find_weight_files(location))[0][0])


def origin_of(task: TrainingTask) -> Omitted | None:
    """The parameters that the task takes from its starting model, and that model."""
    if task.weights is None or not (names := task.from_starting_files()):
        return None
    place = os.path.abspath(task.weights) if os.path.exists(task.weights) else task.weights
    return Omitted(tuple(names), place, starting_checksum(task.weights))


def note_starting_weights(task: TrainingTask, run: DistModel, transport: Transport) -> None:
    """Let the run's checkpoints omit its frozen weights. Every rank calls this."""
    with transport.failing_together():
        origin = None if transport.rank else origin_of(task)
    if (origin := transport.broadcast_object(origin)) is not None:
        run.note_starting_weights(origin)
