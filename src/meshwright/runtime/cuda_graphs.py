"""Replaying a step's forward and backward pass as one CUDA graph, which the host launches at once.

A graph repeats the kernels and collectives that it has recorded, on the same memory. So the inputs
are copied to fixed places, and the store is handed the recorded gradients after each replay.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.errors import UnsupportedError, warn
from meshwright.ir.experts import GROUPED_MM
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.program import program as code
from meshwright.runtime.executor import Executor
from meshwright.runtime.store import Store

_WARM_UP = 2
"""Steps in which the libraries compile, allocate their workspaces and connect."""
_PATIENCE = 30
_RECORDABLE = {
    *(code.Compute, code.ComputeInTiles, code.Start, code.Wait, code.Select, code.Collect),
    *(code.Load, code.Accumulate, code.Gather, code.Release, code.Scatter, code.Reduce),
    *(code.Update, code.Refresh),
}
Results = tuple[list[Tensor], frozenset[str]]


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: dict[int, Tensor]
    results: Results
    buffers: list[dict[str, Any]]


class GraphReplay:
    """It holds one graph, for the Program that has run last. Every rank makes the same calls.

    NCCL needs all ranks to record a collective, or none.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._transport = store, store.transport
        self._key: Hashable = None
        self._runs, self._launched, self._serves = 0, 0, False
        self._recording: _Recording | None = None

    def run(
        self,
        executor: Executor,
        inputs: Mapping[int, Tensor],
        version: Hashable,
        is_whole_step: bool,
    ) -> Results:
        """As `executor.run`, in training. `version` changes when its functions do."""
        if not is_whole_step:
            self._key = self._recording = None
            warn("cuda_graphs has no effect on a step that accumulates several batches.")
            return executor.run(inputs)
        if self._key != (executor, version):
            self._key, self._runs, self._recording = (executor, version), 0, None
        self._runs, self._launched = self._runs + 1, self._launched + 1
        if self._launched == _PATIENCE and self._runs <= _WARM_UP:
            warn("cuda_graphs has no effect, since the steps keep changing shape. Leave it out.")
        if self._runs == _WARM_UP:
            self._serves = self._agree(self._obstacle(executor.program, inputs))
        if self._runs <= _WARM_UP or not self._serves:
            return executor.run(inputs)
        for storage in self._store.storages:
            storage.finish_gather()
        recording = self._recording = self._recording or self._record(executor, inputs)
        for slot, tensor in inputs.items():
            recording.inputs[slot].copy_(tensor)
        recording.replay()
        self._launched = 0
        for storage, buffers in zip(self._store.storages, recording.buffers):
            storage.take_gradient_buffers(buffers)
        return recording.results

    def _obstacle(self, program: code.Program, inputs: Mapping[int, Tensor]) -> str:
        calls = {node.call for graph in program.graphs() for node in graph.nodes}
        if not self._transport.is_recordable:
            return "the run is not on GPUs, each with a process of its own"
        if any(c.op == LOCAL_MAP or not c.op.startswith(("aten.", "mw.")) for c in calls):
            return "the step has a local_map or a custom operation, whose Python must run each time"
        if any(c.op == GROUPED_MM and c.inputs[0].dtype != torch.bfloat16 for c in calls):
            return "the host launches the experts' products by their loads"
        if {type(step.instruction) for step in program.steps} - _RECORDABLE or any(
            tensor.device != self._transport.device for tensor in inputs.values()
        ):
            return "the host takes part in the step, as it does with ep or offloading"
        return ""

    def _agree(self, obstacle: str) -> bool:
        if (rank := self._transport.first_rank(bool(obstacle))) is not None:
            obstacle = self._transport.broadcast_object(obstacle, rank)
            warn(f"cuda_graphs has no effect, since {obstacle}.")
        return rank is None

    def _record(self, executor: Executor, inputs: Mapping[int, Tensor]) -> _Recording:
        store, fixed = self._store, {slot: tensor.clone() for slot, tensor in inputs.items()}
        store.reuses_gradients = True

        def passes() -> Results:
            results = executor.run(fixed)
            store.finish_sums()
            return results

        with self._transport.failing_together():
            try:
                replay, results = backend_of(self._transport.device.type).record(passes)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                raise UnsupportedError(
                    f"the step cannot be recorded as a CUDA graph: {cause}. Leave out cuda_graphs."
                ) from error
        return _Recording(replay, fixed, results, [s.gradient_buffers() for s in store.storages])
