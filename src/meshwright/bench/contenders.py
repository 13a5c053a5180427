"""The contenders of a lane. Each starts from the same weights, and trains on one random batch."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from meshwright.api.distribute import choose_kernel
from meshwright.bench.marks import MarkedRun
from meshwright.bench.results import MARKS, SILENT, STOCK
from meshwright.bench.stock_kernels import with_our_kernels
from meshwright.comm.transport import Collective, Pieces, Transport, Wait
from meshwright.job.process_mesh import ProcessMesh
from meshwright.manual.run import check_supported
from meshwright.planner.plan import Plan
from meshwright.program.schedules import is_plain
from meshwright.strategy import Strategy
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import Batch, TrainingTask
from meshwright.train.trainer.optimizer import make_optimizer
from meshwright.verification.case import Case
from meshwright.verification.from_config import case_of
from meshwright.verification.parallel_runs import distribute_case, manual_run
from meshwright.verification.reference import plain_model

T = TypeVar("T")
Setting = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Contender:
    """A run that is ready to be timed. Each of its steps is taken inside `setting`."""

    run: Callable[[Batch], Tensor]
    batch: Batch
    plan: Plan | None = None
    notes: Sequence[str] = ()
    setting: Setting = nullcontext

    def step(self) -> float:
        """Take a step, wait for the device to finish it, and return the loss."""
        with self.setting():
            loss = self.run(self.batch)
        if loss.is_cuda:
            torch.cuda.synchronize()
        return float(loss)


def build_contender(
    name: str,
    task: TrainingTask,
    config: RunConfig,
    mesh: ProcessMesh,
    same_kernel: bool | None,
) -> Contender:
    batch = task.for_comparison(task.random_batch(config.training.batch_size, 0), 0)
    case = case_of(task, config, [batch])
    if name in (*STOCK, MARKS):
        return _by_hand(name, case, config, mesh, same_kernel)
    if name == SILENT:
        name, mesh = "static", ProcessMesh.of(mesh.grid, _Silent(mesh.transport))
    if name == "bitwise":
        strategy = dataclasses.replace(case.strategy, bitwise=True)
        name, case = "static", dataclasses.replace(case, strategy=strategy)
    run, _ = distribute_case(case, mesh, name)
    notes = []
    if not is_plain(run.strategy) and config.strategy.schedule == "auto" and name == "static":
        chosen = (
            f"{run.strategy.schedule}, with {run.strategy.stages_per_rank} stage(s) on each rank"
        )
        notes.append(f"Static mode has chosen the schedule {chosen}. Stock PyTorch's is 1F1B.")
    return Contender(run, batch, run.plan, notes)


def _by_hand(
    name: str, case: Case, config: RunConfig, mesh: ProcessMesh, same_kernel: bool | None
) -> Contender:
    """Stock PyTorch, or the loop with marks. That has torch's kernels too."""
    compiled = name == "compiled"
    strategy, notes = (
        dataclasses.replace(config.strategy, compile=compiled, cuda_graphs=False, bitwise=False),
        [],
    )
    if "pp" in config.parallel.mesh and not is_plain(strategy):
        strategy = dataclasses.replace(
            strategy, schedule="1f1b", virtual_stages=1, pipeline_cuts=()
        )
        notes.append("Stock PyTorch's pipeline is 1F1B, with one stage on each rank.")
    if strategy.precision == "fp8":
        strategy = dataclasses.replace(strategy, precision="bf16")
        notes.append("Stock PyTorch has no training in fp8, and runs in bf16.")
    check_supported(case.make_model(), batch := case.batches[0], config.parallel.mesh, strategy)
    fused = partial(make_optimizer, config=config, fused=True)
    case = dataclasses.replace(case, strategy=strategy, make_optimizer=fused)
    if name == MARKS:
        run: Any = MarkedRun(plain_model(case, mesh.device).model, fused, mesh, strategy)
    else:
        run = manual_run(case, mesh, mesh.device)
    is_lent = strategy.precision != "fp32" if same_kernel is None else same_kernel
    about_kernels, setting = lent_kernels(strategy, mesh, is_lent)
    return Contender(run, batch, None, [*notes, *about_kernels], setting)


def lent_kernels(strategy: Strategy, mesh: ProcessMesh, is_lent: bool) -> tuple[list[str], Setting]:
    """A note on the matrix kernels, and what stock PyTorch takes its steps in."""
    kernel, notes = choose_kernel(strategy, mesh.transport), []
    if kernel != "aten":
        other = (
            "So is stock PyTorch's, for this benchmark" if is_lent else "Stock PyTorch has its own"
        )
        notes.append(f'Our matrix kernel on this processor is "{kernel}". {other}.')
    lends = is_lent and mesh.device.type == "cpu"
    return notes, partial(with_our_kernels, kernel) if lends else nullcontext


class _Silent(Transport):
    """A transport that sends nothing. A run on it shows the speed with free communication."""

    def __init__(self, real: Transport) -> None:
        self._real, self._blanks = real, dict[tuple[Any, ...], Tensor]()
        self.rank, self.world_size, self.device = real.rank, real.world_size, real.device

    def open_groups(self, groups: Iterable[tuple[int, ...]]) -> None:
        pass

    def _start(
        self, collective: Collective, tensors: Pieces, dtype: torch.dtype, into: Pieces | None
    ) -> Wait:
        if into is not None:
            # What is not sent is left as it is, and new memory might hold slow, denormal numbers.
            if not collective.reduces:
                for target in (t for rank, t in zip(collective.sources, into) if rank != self.rank):
                    target.zero_()
            elif into[0].dtype != tensors[0].dtype:
                into[0].copy_(tensors[0])
            return lambda: list(into)
        if collective.reduces:
            return lambda: [collective.outgoing(tensors)[self.rank].to(dtype).contiguous()]
        return lambda: [self._blank(shape, dtype) for shape in collective.received]

    def widens(self, collective: Collective) -> bool:
        return self._real.widens(collective)

    def _blank(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (shape, dtype) not in self._blanks:
            self._blanks[shape, dtype] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self._blanks[shape, dtype]

    def broadcast(self, tensor: Tensor) -> None:
        self._real.broadcast(tensor)

    def all_gather_object(self, item: T) -> list[T]:
        return self._real.all_gather_object(item)

    def broadcast_object(self, item: T, source: int = 0) -> T:
        return self._real.broadcast_object(item, source)

    def start_largest(self, *numbers: int) -> Callable[[], list[int]]:
        return lambda: list(numbers)
