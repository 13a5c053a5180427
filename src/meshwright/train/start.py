"""Start a run: on processes of our own, or as one rank of a torchrun job."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from meshwright.data.features import is_feature_folder
from meshwright.data.tokens.sources import find_sources
from meshwright.errors import InputError
from meshwright.job.launcher import Place
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import NoEffect, Reporter, reporting_warnings
from meshwright.train.launch.processes import check_processes, launch
from meshwright.train.launch.stopping import RunError, blame
from meshwright.train.resolving import after_restart, laid_out, resolved
from meshwright.train.run_folder import check_folder, earlier_run
from meshwright.train.text_files import text_files

T = TypeVar("T")


def start(config: RunConfig, place: Place | None, devices: int | None, report: Reporter) -> None:
    """Carry out the run. `place` is that of this process, if it belongs to a job already."""
    devices = job_devices(place, devices)
    if not (config.do_train or config.do_eval or config.test_batches):
        raise InputError("do_train, do_eval and do_predict are all false. Make one of them true.")
    if config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with reporting_warnings(report):
        config = after_restart(config)
        goes_on = config.do_train and not config.overwrite
        earlier = earlier_run(config.out) if goes_on else None
        config = resolved(config, devices, earlier)
        report(NoEffect(config.no_effect))
        # These mistakes can be found at once, before any process has loaded torch.
        if config.out is not None and config.do_train and (place is None or place.rank == 0):
            check_folder(config.out, config.overwrite)
        if place is None:
            check_processes(math.prod(config.mesh.values()))
        check_data(config)
        config = laid_out(config, place, report)
        if place is None:
            launch(partial(_launched_rank, config), math.prod(config.mesh.values()), report)
            return
        from meshwright.train.trainer.loop import train

        try:
            train(config, place, report, _leave)
        except Exception as error:
            raise blame(place.rank, error) from error


def job_devices(place: Place | None, devices: int | None) -> int | None:
    if place is not None and devices not in (None, place.world_size):
        raise InputError(f"--devices is {devices}, in a job of {place.world_size}. Leave it out.")
    return place.world_size if place else devices


def result_of_job(
    task: Callable[[Reporter], T],
    config: RunConfig,
    place: Place | None,
    processes: int,
    report: Any,
) -> T:
    """Rank 0's result of `task`, which is pickled: in this job, or on processes of our own."""
    if place is not None:
        try:
            return _in_job(task, config, report)
        except Exception as error:
            raise blame(place.rank, error) from error
    results: list[Any] = []

    def receive(event: Any) -> None:
        (results.extend if isinstance(event, list) else report)(event)

    launch(partial(_launched_task, task, config), processes, receive)
    return results[0]


def _launched_task(
    task: Callable[[Reporter], T], config: RunConfig, place: Place, send: Any
) -> None:
    result = _in_job(task, config, lambda event: None if place.rank else send(event))
    if not place.rank:
        send([result])


def _in_job(task: Callable[[Reporter], T], config: RunConfig, report: Reporter) -> T:
    if config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from meshwright.train.trainer.loop import leave_job, set_up_device

    set_up_device(config)
    result = task(report)
    leave_job()
    return result


def check_data(config: RunConfig) -> None:
    if config.is_diffusion or config.data is None:
        return
    if is_feature_folder(config.data):
        raise InputError(
            f"{config.data} holds the features of images, and {config.model} is no DiT. Give "
            "text or token files, or a --model such as dit-s/2."
        )
    if not find_sources(config.data) and config.text_version > 1:
        text_files(config).pieces()


def _launched_rank(config: RunConfig, place: Place, send: Any) -> None:
    """The launcher takes an error that is sent to it for the end of the job."""
    from meshwright.train.trainer.loop import train

    train(config, place, send if place.rank == 0 else lambda event: None, send)


def _leave(error: RunError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
