"""`DistModel`, the run that `distribute` and `to_static` give. Each call is one training step."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright._torch import write_count
from meshwright.api.accumulation.as_one_batch import AsOneBatch
from meshwright.api.accumulation.weighting import GivenWeights, Weighting, listed_batches, turns_of
from meshwright.api.batch import from_local_rows
from meshwright.api.call import Mode, RunCall, Turn
from meshwright.api.call_agreement import Agreement, Gatherer, with_spread_masks, with_unpadded
from meshwright.api.engine import Engine, Outcome, Reading
from meshwright.api.specification import Specification
from meshwright.api.state.binding import ModelBinding
from meshwright.api.state.other_optimizers import note_parameters, updating
from meshwright.api.state.saving import Saver, Stateful, boxes_of_share
from meshwright.api.state.sharded_state import restore, sharded_state
from meshwright.api.state.starting_weights import StartingWeightsWatch
from meshwright.api.trees import filled
from meshwright.capture.precision import check_autocast
from meshwright.checkpoint.boxes import Box, boxes_of, whole_box
from meshwright.checkpoint.index import Omitted
from meshwright.checkpoint.writing import CheckpointWrite
from meshwright.errors import InputError, MeshwrightError
from meshwright.planner.plan import Plan
from meshwright.program.traffic import Traffic
from meshwright.runtime.optimizer import Updater
from meshwright.strategy import Strategy

_THOROUGH_CALLS = 3


class LocalShards(NamedTuple):
    """One rank's pieces of each tensor, by name.

    Attributes:
        weights: The master weights, which the optimizer updates.
        in_use: The copies that the next step will read, such as those in bf16, where they are kept.
    """

    weights: dict[str, list[Box]]
    in_use: dict[str, list[Box]]
    buffers: dict[str, list[Box]]


class DistModel:
    """A model, its loss and its optimizer on a mesh. Every rank makes the same calls of it.

    Attributes:
        plan: Where the parameters live, and how the example batch is computed.
        metrics: The last call's global metrics: the entries of `loss_fn` other than "loss".
    """

    def __init__(
        self,
        spec: Specification,
        plan: Plan,
        updater: Updater,
        binding: ModelBinding,
        engine: Engine,
        modes: tuple[Mode, ...],
        as_batch: Callable[[tuple[Any, ...], Mode], Any],
    ) -> None:
        self.plan = plan
        self.metrics: dict[str, Tensor] = {}
        self._spec, self._updater, self._binding, self._engine = spec, updater, binding, engine
        self._transport = updater.store.transport
        self._modes, self._mode, self._as_batch = modes, modes[0], as_batch
        self._calls = self._samples = 0
        self._used: set[str] = set()
        self._start: StartingWeightsWatch | None = None
        self._as_one = AsOneBatch(spec, plan.mesh, engine, updater)
        updater.access.repeat_last = engine.repeat_last
        if spec.optimizer is not None:
            trained = [spec.parameters[name] for name in spec.trained()]
            note_parameters(trained, spec.parameters.values())
        self._lent, self._buffer_marks = False, self._marks_of_buffers()

    def __call__(self, /, *batch: Any, **scalars: Any) -> Any:
        """One optimizer step on one global batch; or its loss alone, or its outputs.

        Keywords go to `loss_fn`. Under `torch.no_grad()` there is no step.
        """
        mode, outcome = self._pass(batch, scalars, Turn())
        if mode == "predict":
            self.metrics = {}
            return filled(outcome.nesting, outcome.results)
        return self._conclude(mode, outcome.results)

    def accumulate(
        self,
        batches: Iterable[Any],
        /,
        *,
        weights: Iterable[float] | None = None,
        **scalars: Any,
    ) -> Tensor:
        """One optimizer step on several batches, which may differ in shape. Gives the loss.

        The loss, the metrics and the gradients are those of one batch that has all of their rows.
        With `weights`, each batch is computed by itself, and they are the sums with those weights.
        """
        self._require_shards("be called")
        mode, parts = self._mode_now(), []
        with torch.inference_mode(False), self._engine.calling():
            listed, calls = self._agreed_calls(mode, batches, weights, scalars)
            weighting: Weighting = GivenWeights(calls)
            if weights is None and len(calls) > 1:
                weighting = self._as_one.weighting(calls)
        for batch, turn in zip(listed, weighting.turns):
            parts.append(self._pass(batch, scalars, turn)[1].results)
        try:
            results = weighting.combine(parts)
        except InputError:
            self._updater.store.finish_sums()
            raise
        return self._conclude(mode, results)

    def backward(self, batch: Any, number: int, is_last: bool) -> dict[str, Tensor]:
        """For a loop that is not ours: add the gradients of batch `number` of an update.

        Gives the loss and the metrics. After the last batch come `clip` and `update`.
        """
        results = self._pass((batch,), {}, Turn(number, is_last))[1].results
        self._updater.store.is_adding_up = True
        return results

    def drop_gradients(self) -> None:
        """Forget what `backward` has added up."""
        self._updater.store.begin_step()

    @torch.inference_mode(False)
    def clip(self, limit: float) -> None:
        """Complete the gradients that `backward` has added up, and clip them to this norm."""
        self._updater.clip_limit = limit
        self._updater.clip(frozenset(self._used))

    def update(self) -> None:
        """Step the optimizer with the gradients that `clip` has completed."""
        with updating():
            self._updater.update()

    def _mode_now(self) -> Mode:
        has_gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        return "no_grad" if self._mode == "train" and not has_gradients else self._mode

    def _pass(
        self, batch: tuple[Any, ...], scalars: dict[str, Any], turn: Turn
    ) -> tuple[Mode, Outcome]:
        """The forward and backward pass of one batch."""
        self._require_shards("be called")
        mode, self._updater.store.is_adding_up = self._mode_now(), False
        with torch.inference_mode(False), self._engine.calling():
            agreement = self._agreement(mode, batch, scalars, turn)
            call = agreement.call(self._engine.repeat_last)
            self._calls += 1
            if self._updater.is_stale():
                self._updater.follow_edits()
            outcome = self._engine.run(call, agreement.confirm)
            self._buffer_marks = self._marks_of_buffers()
        if mode == "train":
            self._used = {*outcome.used, *(self._used if turn.number else ())}
            self._samples = 0
            note_parameters((), agreement.inputs.values())
        self._samples += mode == "no_grad"
        return mode, outcome

    def _conclude(self, mode: Mode, results: Mapping[str, Tensor]) -> Tensor:
        if mode == "train":
            self._updater.clip(frozenset(self._used))
            self.update()
        self.metrics = {name: t for name, t in results.items() if name != "loss"}
        return results["loss"]

    def _request(
        self, mode: Mode, batch: tuple[Any, ...], scalars: dict[str, Any], turn: Turn, skip: int = 0
    ) -> RunCall:
        """`skip` counts the passes that come before this one, and have not been made yet."""
        self._spec.follow_structure()
        self._spec.refuse_training_without_master()
        check_autocast(self._spec.strategy, self._transport.device.type)
        call = RunCall.of(mode, self._as_batch(batch, mode), scalars, self._spec.real)
        sample = self._samples + skip + 1 if mode == "no_grad" else -turn.number
        call = replace(call, sample=sample, turn=turn)
        return with_unpadded(call) if turn.folds_masks else call

    def _agreed_calls(
        self,
        mode: Mode,
        batches: Iterable[Any],
        weights: Iterable[float] | None,
        scalars: dict[str, Any],
    ) -> tuple[list[tuple[Any, ...]], list[RunCall]]:
        """The arguments and the calls for `accumulate`, once all ranks are known to make them."""
        requests: Sequence[RunCall | Exception]
        try:
            listed = listed_batches(batches, mode)
            arguments = [(batch,) for batch in listed]
            requests = [
                self._request(mode, batch, scalars, turn, turn.number)
                for batch, turn in zip(arguments, turns_of(len(listed), weights))
            ]
        except Exception as error:
            requests = [error]
        calls, repeat_last = [], self._engine.repeat_last
        for request in requests:
            agreement = Agreement(request, Reading("accumulate"), "", None, self._transport)
            calls.append(
                with_spread_masks(agreement.call(repeat_last), self._transport, repeat_last)
            )
        return arguments, calls

    def _agreement(
        self, mode: Mode, batch: tuple[Any, ...], scalars: dict[str, Any], turn: Turn
    ) -> Agreement:
        """An error of this rank's is held back, so that all ranks raise it."""
        request: RunCall | Exception
        reading, optimizer = Reading(""), ""
        changes = self._marks_of_buffers().items() - self._buffer_marks.items()
        edited = {name: self._spec.tensor(name) for name, _ in changes}
        try:
            request = self._request(mode, batch, scalars, turn)
            optimizer = self._updater.condition()
        except Exception as error:
            request = error
        if isinstance(request, RunCall):
            request = with_spread_masks(request, self._transport, self._engine.repeat_last)
            gather = Gatherer(request, self.plan.mesh, self._transport, self._engine.repeat_last)
            try:
                reading = self._engine.read(replace(request, gather=gather))
            except Exception as error:
                request = error
            gather.raise_if_settled()
        reading = reading._replace(
            inputs={**reading.inputs, **edited},
            repeats=reading.repeats and not self._updater.is_stale(),
        )
        return Agreement(
            request, reading, optimizer, self._calls < _THOROUGH_CALLS, self._transport
        )

    def _marks_of_buffers(self) -> dict[str, tuple[int, int]]:
        """They change when the loop edits a buffer, which the ranks must then compare."""
        buffers = {name: self._spec.tensor(name) for name in self._spec.buffers}
        return {n: (id(t), 0 if t.is_inference() else write_count(t)) for n, t in buffers.items()}

    def train(self) -> "DistModel":
        """Later calls take a step. Each module is in the mode that its own `training` flag says."""
        return self._switch("train", "an optimizer and a loss")

    def eval(self) -> "DistModel":
        """Later calls give the loss alone, with dropout off."""
        return self._switch("eval", "a loss")

    def predict(self) -> "DistModel":
        """Later calls give the model's outputs, whole on every rank, with dropout off."""
        return self._switch("predict", "")

    def _switch(self, mode: Mode, needs: str) -> "DistModel":
        if mode not in self._modes:
            raise InputError(f"{mode} mode needs {needs}. Give them when the run is made.")
        self._mode = mode
        return self

    @property
    def strategy(self) -> Strategy:
        """The one that was given, with the pipeline's schedule that has been chosen."""
        return self._spec.strategy

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping; None where clipping is off."""
        return self._updater.grad_norm

    @property
    def steps(self) -> int:
        """The updates so far. A step that overflows in fp16 makes none."""
        return self._updater.updates

    @property
    def attempted_steps(self) -> int:
        """The training calls so far, with those that overflowed in fp16."""
        return self._updater.attempts

    @property
    def loss_scale(self) -> float:
        """What the next step multiplies the loss by in fp16; otherwise 1."""
        return self._updater.loss_scale

    def shard_batch(self, local: Any) -> Any:
        """The global batch made of each `dp` rank's own rows, in the order of the ranks.

        The ranks may hold different numbers of rows, or none. Only the run can read the result.
        """
        return from_local_rows(local, self.plan.mesh, self._transport)

    def full_state_dict(self, main_only: bool = False) -> dict[str, Any]:
        """Whole CPU tensors under the model's own names. With `main_only`, others get `{}`."""
        self._require_shards("gather its weights")
        return self._binding.full_state_dict(keep=not main_only or self._transport.rank == 0)

    def on_host_of_rank_0(self) -> AbstractContextManager[nn.Module]:
        """Inside, rank 0's model has whole CPU copies of its tensors, for code that saves it."""
        self._require_shards("gather its weights")
        return self._binding.on_host(keep=self._transport.rank == 0)

    def full_gradients(self) -> dict[str, Tensor]:
        """The last step's gradients after clipping, as whole CPU tensors, less the unused ones."""
        return self._updater.full_gradients()

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each of the last step's gradients, after clipping. None is gathered."""
        return self._updater.gradient_norms()

    def checksum(self, gradients: bool = False) -> str:
        """Of the bits of the trained weights, or of the last step's gradients, on any layout."""
        self._require_shards("give a checksum")
        return self._updater.checksum(gradients)

    @property
    def bits_depend_on(self) -> dict[str, Any]:
        """In a bitwise run, what must be alike for another run to have the same bits."""
        return dict(self._updater.decide_bits)

    def local_shards(self) -> LocalShards:
        """This rank's weights and buffers as they are stored, with no collective and no copy."""
        store, spec, in_use = self._updater.store, self._spec, {}
        weights = {name: boxes_of_share(store, name, store.share(name)) for name in store.plans}
        for name, plan in store.plans.items():
            storage, rank = store.storage_of[name], self._transport.rank
            if rank in plan.stored.mesh and storage.keeps_a_copy:
                region = plan.stored.region(plan.shape, rank)
                in_use[name] = boxes_of(storage.weight(name), region, 0)
        buffers = {n: whole_box(b) for n in spec.buffers if (b := spec.tensor(n)) is not None}
        return LocalShards(weights, in_use, buffers)

    def watch_gradients(self, hook: Callable[[dict[str, list[Box]]], None]) -> None:
        """Show `hook` this rank's shards of the clipped gradients, just before each update."""
        updater, store = self._updater, self._updater.store

        def show() -> None:
            used = (name for name in updater.last_used if store.share(name).numel())
            hook({name: boxes_of_share(store, name, store.gradient(name)) for name in used})

        updater.before_step = show

    @contextmanager
    def optimizer_shards(self, edits_weights: bool = False) -> Iterator[None]:
        """Inside, the optimizer's parameters and state are this rank's shards, as plain tensors.

        Every rank enters this. With `edits_weights`, later calls use what was written to them.
        """
        with self._updater.on_shares():
            yield
        if edits_weights:
            self._updater.follow_handles()

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """The plain whole model, on every rank. The run goes on from rank 0's weights."""
        self._require_shards("be gathered again")
        self._lent = True
        try:
            with self._binding.gathered() as model:
                yield model
        finally:
            self._lent, self._buffer_marks = False, self._marks_of_buffers()

    def _require_shards(self, action: str) -> None:
        if self._lent:
            raise MeshwrightError(f"the run cannot {action} inside run.gathered(). Leave it first.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the weights, buffers and optimizer state: not copies of them."""
        self._require_shards("give its state")
        return sharded_state(self._spec, self._updater)

    @torch.inference_mode(False)
    @torch.no_grad()
    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` gave on the same rank of a run with the same layout."""
        self._require_shards("load a state")
        restore(self._spec, self._updater, state)

    def save(
        self, dir: str | os.PathLike[str], extra: Mapping[str, Stateful] | None = None
    ) -> None:
        """Write the weights, the optimizer and the random state, for any mesh and either mode.

        `extra` names objects with a `state_dict`, such as a scheduler or a loader. A checkpoint
        that is in the folder already stays whole until the new one is.
        """
        self._saver().begin(Path(dir), extra or {}).finish()

    def note_starting_weights(self, origin: Omitted) -> None:
        """For the trainer, before any step or load: these parameters have the values of that model.

        Checkpoints then omit those of them that are frozen, for as long as they stay unchanged.
        """
        self._start = StartingWeightsWatch(self._spec, self._updater.store, origin)

    def start_save(self, dir: Path, weights_only: bool, kept: Collection[str]) -> CheckpointWrite:
        """Begin a `save` that a thread writes while the steps go on. Every rank must `finish` it.

        With `weights_only`, only the entries `kept` of the optimizer's state are written.
        """
        return self._saver(weights_only, kept).begin(dir, {}, background=True)

    @torch.inference_mode(False)
    def load(
        self,
        dir: str | os.PathLike[str],
        extra: Mapping[str, Stateful] | None = None,
        *,
        weights_only: bool = False,
    ) -> None:
        """Go on from what `save` wrote. A checkpoint that is damaged changes nothing.

        With `weights_only`, the optimizer and the count of steps stay as they are.
        """
        self._saver(weights_only).load(Path(dir), extra or {})

    def _saver(self, weights_only: bool = False, kept: Collection[str] = ()) -> Saver:
        self._require_shards("save or load a checkpoint")
        return Saver(self._spec, self._updater, weights_only, kept, self._start)

    def export(self, dir: str | os.PathLike[str]) -> None:
        """Write the weights as safetensors: a transformers folder, where the model is one."""
        self._require_shards("be exported")
        self._binding.export(Path(dir))

    def serial_main_program(self, mode: Mode | None = None) -> str:
        """The one-device graph of the last call, or before that of the example batch."""
        return str(self._compiled(mode)[0])

    def dist_main_program(self, mode: Mode | None = None) -> str:
        """This rank's Program for the last call, or the last in `mode`, with its local graphs."""
        return str(self._compiled(mode)[1])

    def _compiled(self, mode: Mode | None) -> tuple[object, object]:
        if mode is not None and mode not in self._modes:
            raise InputError(f"the run has no mode {mode!r}. Name one of {list(self._modes)}.")
        return self._engine.compiled(mode)

    def collectives(self) -> Traffic:
        """This rank's collectives in the last call, with their bytes, modules and source lines."""
        return self._engine.traffic()
