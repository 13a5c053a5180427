"""To find the module where a run goes wrong, hooks record each module's inputs and outputs.

They are returned as metrics of the loss, which every kind of run can compute and gather.
"""

import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from meshwright.api.specification import call_model
from meshwright.api.trees import map_leaves
from meshwright.capture.loss import default_loss, loss_and_metrics
from meshwright.verification.case import Case

_MARK = "\0"


def recording_activations(case: Case) -> Case:
    """The same case with those metrics, in the order of execution. `read_name` decodes them."""
    recorder = _Recorder()

    def watched(make: Any) -> nn.Module:
        model = make()
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(recorder.before, path), with_kwargs=True)
            module.register_forward_hook(partial(recorder.after, path))
        return model

    def forward(model: nn.Module, batch: Any) -> Any:
        recorder.found, recorder.calls, recorder.known = {}, Counter(), {}
        return (case.forward_fn or call_model)(model, batch)

    def loss(output: Any, batch: Any) -> dict[str, Tensor]:
        result = case.loss_fn(output, batch) if case.loss_fn else default_loss(output)
        found, recorder.found, recorder.known = recorder.found or {}, None, {}
        return {**found, "loss": loss_and_metrics(result)["loss"]}

    return replace(
        case,
        make_model=partial(watched, case.make_model),
        make_whole=case.make_whole and partial(watched, case.make_whole),
        forward_fn=forward,
        loss_fn=loss,
    )


def is_activation(metric: str) -> bool:
    return _MARK in metric


def read_name(metric: str) -> tuple[str, str, str]:
    """The side (input or output), the module, and which of its tensors and calls."""
    side, module, place, call = metric.split(_MARK)
    which = [f"item {place}"] * (place not in ("", "0")) + [f"call {call}"] * (call != "1")
    return side, module, ", ".join(which)


class _Recorder(threading.local):
    """Simulated ranks and dynamic micro-batches are threads. `found` is None in a backward pass."""

    found: dict[str, Tensor] | None = None
    calls: Counter[str]
    known: dict[int, Tensor]

    def before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.found is not None:
            self.calls[path] += 1
            self._note("input", path, {**dict(enumerate(args)), **kwargs})

    def after(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        self._note("output", path, output)

    def _note(self, side: str, path: str, tree: Any) -> None:
        def note(place: str, leaf: Any) -> Any:
            is_number = isinstance(leaf, Tensor) and leaf.is_floating_point()
            if is_number and self.found is not None and id(leaf) not in self.known:
                self.known[id(leaf)] = leaf
                name = _MARK.join((side, path, place, str(self.calls[path])))
                self.found[name] = leaf.detach().clone()
            return leaf

        map_leaves(tree, note)
