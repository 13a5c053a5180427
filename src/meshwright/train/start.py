"""Start a run: on processes of our own, or as one rank of a torchrun job."""

import math
from functools import partial

from meshwright.data.text import read_documents
from meshwright.layout.mesh import resolve_sizes
from meshwright.train.config import RunConfig
from meshwright.train.devices import local_mesh
from meshwright.train.events import Report, reporting_warnings
from meshwright.train.job import Place, blame
from meshwright.train.launch import launch
from meshwright.train.metrics import check_folder


def start(config: RunConfig, place: Place | None, report: Report) -> None:
    """Carry out the run. `place` is that of this process, if it belongs to a job already."""
    sizes = resolve_sizes(config.mesh, place.world_size) if place else local_mesh(config.mesh)
    task = partial(_train_rank, config.model_copy(update={"mesh": sizes}))
    with reporting_warnings(report):
        # These mistakes can be found at once, before any process has loaded torch.
        if config.out is not None and (place is None or place.rank == 0):
            check_folder(config.out)
        if config.data is not None:
            next(read_documents(config.data, config.text_key))
        if place is None:
            launch(task, math.prod(sizes.values()), report)
            return
        try:
            task(place, report)
        except Exception as error:
            raise blame(place.rank, error) from error


def _train_rank(config: RunConfig, place: Place, report: Report) -> None:
    from meshwright.train.loop import train

    train(config, place, report if place.rank == 0 else lambda event: None)
