"""The training loop of one rank, from joining its job to its last step.

On a GPU the host runs one step ahead of the device. It queues step n + 1 before it reads the loss
of step n, unless a save, an evaluation or the end of the run needs that loss first. Once a step,
the ranks share a `_Status`, so that all stop or save after the same step.
"""

import math
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshwright.backends.async_copies import Download, Moment
from meshwright.data.prefetch import read_ahead
from meshwright.errors import InputError
from meshwright.files import explaining_write_errors
from meshwright.job.launcher import RankInfo
from meshwright.job.process_mesh import ProcessMesh, init_mesh
from meshwright.job.process_transport import join_job
from meshwright.planner.plan import model_flops
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import Evaluated, Finished, Previewed, Reporter, Stepped, Working
from meshwright.train.launch.devices import NO_GPU
from meshwright.train.launch.stopping import RunError, on_stop_signals
from meshwright.train.launch.watchdog import Watchdog, long_timeout
from meshwright.train.run_folder import METRICS, PREVIEWS, TENSORBOARD, complete_checkpoints
from meshwright.train.tasks.base import Batch, HeldOut, StepSize
from meshwright.train.trainer import agreement, meters
from meshwright.train.trainer.bits import checksums_of
from meshwright.train.trainer.checkpoints import Checkpointer
from meshwright.train.trainer.ema import using_ema
from meshwright.train.trainer.evaluation import held_out_loss, raise_if_unreadable
from meshwright.train.trainer.metrics import Metrics
from meshwright.train.trainer.optimizer import prepare_update
from meshwright.train.trainer.startup import PreparedRun, prepare_run, write_run_file
from meshwright.train.trainer.trackers import Trackers

_PROFILED_STEP = 3


def leave_job() -> None:
    """Close the process group of a run that ended well. After an error, this could block."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def set_up_device(config: RunConfig) -> None:
    # By default cuDNN rounds the operands of an fp32 convolution to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    if config.parallel.device == "cuda" and not torch.cuda.is_available():
        raise InputError(NO_GPU)


def train_rank(
    config: RunConfig, place: RankInfo, report: Reporter, abort: Callable[[RunError], None]
) -> int:
    """Carry out a resolved config. Returns the signal that stopped the run early, or 0.

    `abort` ends the job from another thread, when the watchdog finds it stalled.
    """
    # Torch's own limit names no rank, so ours must come first.
    transport = join_job(timedelta(seconds=2 * long_timeout(config.parallel.timeout)))
    with ExitStack() as stack:
        watchdog = stack.enter_context(
            closing(Watchdog(transport, config.parallel.timeout, abort, config.checkpoint.out))
        )
        agreement.agree_on_software(transport)
        agreement.agree_on_config(transport, config)
        mesh = init_mesh(**config.parallel.mesh)
        prepared = prepare_run(config, mesh, place.local_world_size, report, stack)
        return _Loop(prepared.config, prepared, mesh, watchdog, report).run(stack)


class _Queued(NamedTuple):
    """A step that the device may still be working on.

    `numbers` are its loss, its gradient norm, and the metrics that `names` has."""

    step: int
    began: Moment
    numbers: Download
    names: list[str]
    lr: float
    skipped: bool
    checksums: dict[str, str]


class _Status(NamedTuple):
    """What the ranks tell each other at each step. Each gets the largest of every number.

    `unreadable` says that the batch of the next step could not be read.
    """

    stop: int
    save_is_due: int
    writing: int
    unreadable: int
    memory: int


class _Loop:
    def __init__(
        self,
        config: RunConfig,
        prepared: PreparedRun,
        mesh: ProcessMesh,
        watchdog: Watchdog,
        report: Reporter,
    ) -> None:
        self._config, self._prepared, self._mesh = config, prepared, mesh
        self._run, self._data, self._done = prepared.run, prepared.data, prepared.done
        self._transport, self._watchdog, self._report = mesh.transport, watchdog, report
        self._metrics: Metrics | None = None
        self._stop_asked, self._ideal_seconds = 0, 0.0
        self._sample_tokens = prepared.task.sample_tokens

    def run(self, stack: ExitStack) -> int:
        """Train and evaluate. Stop signals are handled until `stack` closes."""
        config, folder = self._config, self._prepared.folder
        if folder is None:
            self._evaluate("validation", self._data.validation)
            self._evaluate("test", self._data.test)
            return 0
        stopped_by = 0
        with self._transport.failing_together():
            if self._mesh.is_main:
                board = config.logging.tensorboard_dir or folder / TENSORBOARD
                trackers = Trackers(config, folder, self._done)
                self._metrics = Metrics(
                    folder, self._done, board if config.logging.tensorboard else None, trackers
                )
        try:
            if not self._done:
                self._evaluate("validation", self._data.validation)
            saves = Checkpointer(self._run, config, folder, self._transport, self._done)
            stopped_by = self._train(saves, stack)
            if self._done >= config.training.steps > self._prepared.done:
                self._evaluate("validation", self._data.validation)
                self._evaluate("test", self._data.test)
                if self._prepared.task.preview_every:
                    self._preview()
        finally:
            if self._metrics is not None:
                self._metrics.close()
        stopped_by *= self._done < config.training.steps
        if self._metrics is not None:
            self._watchdog.expect("the plot", slow=True)
            self._metrics.plot()
            saved = max(complete_checkpoints(folder), default=None)
            self._report(Finished(folder / METRICS, saved, stopped_by))
        return stopped_by

    def _train(self, saves: Checkpointer, stack: ExitStack) -> int:
        """A GPU is never left idle: a step is read and recorded once the next one is queued."""
        config, first, device = self._config, self._done + 1, self._mesh.device
        steps = range(first, config.training.steps + 1)
        (peak,) = self._transport.largest(int(meters.peak_flops(config, device)))
        self._ideal_seconds = model_flops(self._run.plan) / (self._transport.world_size * peak)
        batches = read_ahead(self._data.batch, steps)
        following = next(batches, None)
        raise_if_unreadable(following, self._transport)
        unread: _Queued | None = None
        status, shapes = _Status(0, 0, 0, 0, 0), set[str]()
        for step in steps:
            assert following is not None and not isinstance(following, Exception)
            batch, shape = following, repr([getattr(t, "shape", 0) for t in following.values()])
            self._watchdog.expect(f"step {step}", slow=shape not in shapes)  # It may be compiled.
            shapes.add(shape)
            began = Moment(device) if unread is None else unread.numbers.arrival
            following = next(batches, None)
            runs_ahead = device.type == "cuda" and step != first
            asked = self._share_status(saves, following) if runs_ahead else None
            with self._profiling(step == min(first + _PROFILED_STEP - 1, config.training.steps)):
                queued = self._queue(step, batch, began)
            if step == first:  # Until now there was nothing to save.
                stack.enter_context(on_stop_signals(self._ask_to_stop, self._stop_if_interrupted))
            status = _Status(*(asked or self._share_status(saves, following))())
            if unread is not None:
                self._record(unread, status, saves)

            ends = status.stop or status.unreadable or step == config.training.steps
            is_asked = bool(ends or _is_due(step, config.checkpoint.save_every))
            is_saved = config.checkpoint.save and (is_asked or bool(status.save_is_due))
            is_evaluated = _is_due(step, config.evaluation.eval_every)
            is_previewed = _is_due(step, self._prepared.task.preview_every)
            if runs_ahead and not (ends or is_saved or is_evaluated or is_previewed):
                unread = queued
                continue
            unread = None
            self._record(queued, status, saves, durably=is_saved)
            if is_saved and not saves.begin(step, by_clock=not is_asked):
                raise self._diverged(step, "its update made weights that are not finite")
            if ends:
                break
            if is_evaluated:
                self._evaluate("validation", self._data.validation)
            if is_previewed:
                self._preview()
        if saves.is_writing():
            self._report(Working("saving"))
        saves.finish()
        saves.tidy()
        raise_if_unreadable(following, self._transport)
        return status.stop

    def _ask_to_stop(self, number: int) -> None:
        self._stop_asked = number
        if self._mesh.is_main and self._done < self._config.training.steps:
            then = "saving it, and " * self._config.checkpoint.save
            text = f"\rfinishing this step, {then}stopping. A second Ctrl-C stops at once.\n"
            with suppress(OSError):  # `print` may be what the signal has interrupted.
                os.write(1, text.encode())

    def _stop_if_interrupted(self, number: int) -> None:
        """SIGTERM often comes twice, from a scheduler and from the launcher. Only a user sends
        SIGINT, and torchrun passes the second on as SIGTERM."""
        is_passed_on = self._stop_asked == signal.SIGINT and number == signal.SIGTERM
        if number == signal.SIGINT or (is_passed_on and dist.is_torchelastic_launched()):
            os._exit(128 + signal.SIGINT)

    def _diverged(self, step: int, cause: str) -> RunError:
        """Note the step in run.json, so that the folder accepts a lower learning rate."""
        folder = self._prepared.folder
        assert folder is not None
        with self._transport.failing_together(), explaining_write_errors(folder):
            if self._mesh.is_main:
                write_run_file(folder, replace(self._prepared.run_file, diverged_at=step))
        config = self._config
        floor = " and --set min_lr=0" * bool(
            config.optimizer.min_lr and config.optimizer.lr_schedule != "constant"
        )
        clip = ", or with --clip-grad-norm 1" * ((config.strategy.clip_grad_norm or math.inf) > 1)
        return RunError(
            f"the run diverged at step {step}: {cause}. Run `meshwright train {folder}` with a "
            f"lower --lr{floor}{clip}. It goes on from its last sound checkpoint, or else from the "
            "start."
        )

    def _share_status(self, saves: Checkpointer, following: object) -> Callable[[], list[int]]:
        unreadable, device = isinstance(following, Exception), self._mesh.device
        memory = meters.peak_memory_bytes(device)
        own = _Status(self._stop_asked, saves.is_due(), saves.is_writing(), unreadable, memory)
        return self._transport.start_largest(*own)

    def _queue(self, step: int, batch: Batch, began: Moment) -> _Queued:
        run, optimizer, updates = self._run.train(), self._prepared.optimizer, self._run.steps
        assert optimizer is not None
        lr = prepare_update(optimizer, self._config, updates + 1)
        loss = run(batch)
        assert run.grad_norm is not None
        # An overflow in fp16 is routine: the update is skipped, and the loss scale comes down.
        numbers = Download(loss, run.grad_norm, *run.metrics.values())
        sums = checksums_of(run) if self._config.strategy.bitwise else {}
        return _Queued(step, began, numbers, list(run.metrics), lr, run.steps == updates, sums)

    def _record(
        self, queued: _Queued, status: _Status, saves: Checkpointer, durably: bool = False
    ) -> None:
        step, began, numbers, names, lr, skipped, checksums = queued
        loss, grad_norm, *others = numbers.wait()
        grad_norm, seconds = 0.0 if skipped else grad_norm, numbers.arrival.seconds_since(began)
        self._watchdog.expect(f"the save after step {step}", slow=True)
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            saves.finish()
            raise self._diverged(step, f"the loss is {loss:.4g}, the gradient norm {grad_norm:.4g}")
        if not status.writing:
            saves.finish()
            saves.tidy()
        if not durably:
            self._watchdog.expect(f"step {step + 1}")
        self._done = step
        size, share = StepSize(self._config.training.batch_size * self._sample_tokens, {}), 1.0
        if self._data.size is not None and self._data.example is not None:
            size = self._data.size(step)
            share = size.tokens / self._data.example["input_ids"].numel()
        rate, mfu = size.tokens / seconds, share * self._ideal_seconds / seconds or None
        metrics = {**dict(zip(names, others)), **size.facts}
        event = Stepped(
            step,
            loss,
            grad_norm,
            lr,
            seconds,
            rate,
            skipped,
            mfu,
            status.memory,
            metrics,
            checksums,
        )
        self._note(event, durably)

    def _evaluate(self, part: str, samples: HeldOut | None) -> None:
        if samples is None:
            return
        work = f"the evaluation after step {self._done}"
        self._watchdog.expect(work, slow=True)
        rows = self._config.eval_batch_size
        metrics = held_out_loss(
            self._run, self._transport, samples, rows, lambda: self._watchdog.expect(work, True)
        )
        task, loss = self._prepared.task, metrics.pop("loss")
        tokens = samples.tokens or samples.count * self._sample_tokens
        exponential = math.inf if loss > 700 else math.exp(loss)
        perplexity = exponential if task.has_perplexity else None
        self._note(Evaluated(self._done, loss, part, tokens, perplexity, metrics))

    def _preview(self) -> None:
        prepared, step = self._prepared, self._done
        assert prepared.preview and prepared.optimizer and prepared.folder
        self._watchdog.expect(f"the preview after step {step}", slow=True)
        picture = prepared.folder / PREVIEWS / f"step-{step}.png"
        with using_ema(prepared.optimizer, self._run):
            prepared.preview(self._run, picture)
        self._report(Previewed(step, picture))

    def _note(self, event: Stepped | Evaluated, durably: bool = False) -> None:
        if self._metrics is not None:
            self._metrics.write(event, durably)
        self._report(event)

    @contextmanager
    def _profiling(self, is_due: bool) -> Iterator[None]:
        """The first rank of each pipeline stage writes a trace."""
        folder, rank = self._prepared.folder, self._mesh.rank
        stage_ranks = self._transport.world_size // self._config.parallel.mesh.get("pp", 1)
        if not (is_due and self._config.logging.profile and folder and rank % stage_ranks == 0):
            yield
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints its every stage
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
            yield
        with explaining_write_errors(folder):
            profile.export_chrome_trace(str(folder / f"trace-rank-{rank}.json"))


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
