"""How `train`, `eval`, `verify` and `bench` get from a config to work on every rank.

`prepare` makes the config definite and checks it, and `run_on_ranks` does the work: on processes
that it starts, or on this one if torchrun or srun has started it as a rank of a job. `place` is
None in the first case. This module loads torch only where it must.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from meshwright.errors import InputError
from meshwright.job.launcher import RankInfo
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import LayoutChosen, NoEffect, Reporter, Working, reporting_warnings
from meshwright.train.launch.devices import hide_gpus_from_cpu_run
from meshwright.train.launch.processes import check_processes, launch
from meshwright.train.launch.stopping import RunError, blame
from meshwright.train.resolving import after_restart, resolved
from meshwright.train.run_folder import check_folder, earlier_run
from meshwright.train.trainer.trackers import check_installed

T = TypeVar("T")
Work = Callable[[RankInfo, Callable[[Any], None], Callable[[RunError], None]], T]
"""What each rank does, given its place, a function for its events, and one that ends the job from
any thread. It is pickled, so it is a module's function or a `partial` of one."""


@dataclass(frozen=True)
class _Result:
    value: Any


def train(config: RunConfig, place: RankInfo | None, devices: int | None, report: Reporter) -> None:
    """Train, or with `do_train` false only evaluate. A run that a signal stops exits with it."""
    if not (
        config.training.do_train or config.evaluation.do_eval or config.evaluation.test_batches
    ):
        raise InputError("do_train, do_eval and do_predict are all false. Make one of them true.")
    with reporting_warnings(report):
        config = prepare(config, place, devices, report)
        if stopped_by := run_on_ranks(partial(_train_rank, config), config, place, report):
            raise SystemExit(128 + stopped_by)


def _train_rank(config: RunConfig, *arguments: Any) -> int:
    from meshwright.train.trainer.loop import train_rank

    return train_rank(config, *arguments)


def prepare(
    config: RunConfig,
    place: RankInfo | None,
    devices: int | None,
    report: Reporter,
    may_simulate: bool = False,
    writes: bool = True,
) -> RunConfig:
    """The config with its mesh and batch sizes, after every check that needs no worker."""
    if place is not None and devices not in (None, place.world_size):
        raise InputError(f"--devices is {devices}, in a job of {place.world_size}. Leave it out.")
    hide_gpus_from_cpu_run(config.parallel.device)
    config = after_restart(config)
    out, overwrite = config.checkpoint.out, config.checkpoint.overwrite
    earlier = earlier_run(out) if config.training.do_train and not overwrite else None
    config = resolved(config, place.world_size if place else devices, earlier)
    report(NoEffect(config.no_effect))
    if (
        writes
        and out is not None
        and config.training.do_train
        and (place is None or place.rank == 0)
    ):
        check_folder(out, overwrite)
    if place is None and not may_simulate:
        check_processes(config.parallel.world_size)
    if config.training.do_train:
        check_installed(config.logging.report_to)
    config.task_config.check_data(config)
    if config.auto is not None:
        report(Working("searching for a layout"))
        from meshwright.train.tools.planning import search_together  # This loads torch.

        config, flags = search_together(config, in_job=place is not None)
        report(LayoutChosen(flags))
    return config


def run_on_ranks(
    work: Work[T],
    config: RunConfig,
    place: RankInfo | None,
    report: Reporter,
    simulate: bool = False,
) -> T:
    """The result of `work`: this rank's in a job, and otherwise rank 0's.

    With `simulate`, one process is started, which stands in for all ranks.
    """
    if place is not None:
        try:
            return _on_rank(work, config, place, report, _exit_with)
        except Exception as error:
            raise blame(place.rank, error) from error
    results = []

    def receive(message: Any) -> None:
        if isinstance(message, _Result):
            results.append(message.value)
        else:
            report(message)

    launch(
        partial(_on_worker, work, config), 1 if simulate else config.parallel.world_size, receive
    )
    return results[0]


def _on_worker(work: Work[T], config: RunConfig, place: RankInfo, send: Any) -> None:
    """The launcher takes an error that is sent to it for the end of the job."""
    report: Any = send if place.rank == 0 else lambda event: None
    report(_Result(_on_rank(work, config, place, report, send)))


def _on_rank(work: Work[T], config: RunConfig, place: RankInfo, report: Any, abort: Any) -> T:
    hide_gpus_from_cpu_run(config.parallel.device)
    from meshwright.train.trainer.loop import leave_job, set_up_device

    set_up_device(config)
    result = work(place, report, abort)
    leave_job()
    return result


def _exit_with(error: RunError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
