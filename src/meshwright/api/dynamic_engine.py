"""Dynamic mode: every call runs the model's own code, on weights in the layouts of the Plan."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from meshwright.api.call import Call
from meshwright.api.custody import Custody
from meshwright.api.engine import Outcome
from meshwright.api.task import Task
from meshwright.dynamic.boundaries import boundaries_of, holding_to
from meshwright.dynamic.plain_draws import PlainDraws
from meshwright.dynamic.randomness import Draws, rank_0s_host_generators
from meshwright.dynamic.scope import Scope, entered
from meshwright.dynamic.tensors import MeshTensor, plain_copy, wrap
from meshwright.dynamic.traffic import Log
from meshwright.dynamic.weights import Weights
from meshwright.errors import BatchError, InputError, UnsupportedError
from meshwright.graph.graph import Graph
from meshwright.layout.placement import REPLICATED, Layout
from meshwright.planner.axis import DATA_AXES
from meshwright.planner.plan import Plan
from meshwright.program.program import Program
from meshwright.program.text import Traffic
from meshwright.state.optimizer import Updater


class DynamicEngine:
    def __init__(self, task: Task, plan: Plan, updater: Updater, custody: Custody) -> None:
        self._task, self._mesh, self._updater, self._guard = task, plan.mesh, updater, custody.guard
        self._store, self._transport = updater.store, updater.store.transport
        self._boundaries = {} if task.marks else boundaries_of(task.model, plan)
        self._traffic = Traffic()

    def traffic(self) -> Traffic:
        return self._traffic

    def compiled(self) -> tuple[Graph, Program]:
        raise UnsupportedError('a dynamic run has no Program. Give mode="static" to see one.')

    def run(self, call: Call, setting: str) -> Outcome:
        task, transport, training = self._task, self._transport, call.mode == "train"
        draws = Draws(self._updater.seed, task.model)
        draws.begin(self._updater.attempts)
        scope, log = Scope(draws), Log(transport, self._mesh, task.model)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            torch.autocast(transport.device.type, enabled=False),
            torch.random.fork_rng(devices=[]),
            rank_0s_host_generators(transport),
            entered(scope, transport),
            log.recording() as self._traffic,
            self._lending(task.trained() if training else frozenset(), log) as weights,
            holding_to(task.model, self._boundaries),
            PlainDraws(transport),
        ):
            results, nesting = task.run(call, self._inputs(call), transport.device.type)
            self._check(scope)
            if training:
                self._backward(results["loss"], weights)
            whole = {name: plain_copy(result.detach()).clone() for name, result in results.items()}
        return Outcome(whole, nesting, frozenset(weights.used))

    @contextmanager
    def _lending(self, trained: frozenset[str], log: Log) -> Iterator[Weights]:
        task, weights = self._task, Weights(self._store, trained, log)
        try:
            self._guard.lent = True
            for name, parameter in weights.parameters.items():
                task.put(name, parameter)
            yield weights
            for name in task.buffers:  # the model may have replaced one with a distributed result
                if isinstance(buffer := task.tensor(name), MeshTensor):
                    task.put(name, plain_copy(buffer))
        finally:
            self._guard.lent = False
            for name, handle in task.parameters.items():
                task.put(name, handle)
            weights.release()

    def _inputs(self, call: Call) -> dict[str, Tensor]:
        """Tensors with a row for each sample are split on the data axes. The others stay plain."""
        transport, inputs = self._transport, {}
        by_rows = tuple(0 if name in DATA_AXES else REPLICATED for name in self._mesh.names)
        for name, part in call.parts().items():
            layout = part.mark
            if layout is None and name in call.batch.parts and call.batch.has_rows(name):
                layout = Layout.chunked(self._mesh, part.shape, by_rows)
            if layout is None:
                inputs[name] = part.local.to(transport.device, copy=True)
            else:
                local = part.in_layout(layout, transport).clone()
                inputs[name] = wrap(local, part.shape, layout, transport)
        return inputs

    def _check(self, scope: Scope) -> None:
        """All the checks of the forward pass cost one wait for the device, and one agreement."""
        if scope.checks:
            messages, found = zip(*scope.checks)
            failed = torch.stack([flag.to(self._transport.device) for flag in found]).tolist()
            first = failed.index(True) if any(failed) else len(failed)
            if not self._transport.same_everywhere(first) or any(failed):
                raise BatchError(messages[min(self._transport.share(first))])

    def _backward(self, loss: Tensor, weights: Weights) -> None:
        if not loss.requires_grad:
            raise InputError(
                "the loss does not depend on any parameter that the optimizer trains. "
                "Look for detach(), no_grad() and requires_grad=False."
            )
        self._store.begin_step()
        loss.backward(torch.full_like(loss, self._updater.loss_scale))
        weights.finish_gradients()
