"""Recording one pass of a model, on fake tensors, as a Graph."""

import pickle
import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright._torch import FakeTensor, quiet_fake_tensors, replaying_views
from meshwright.errors import CaptureError, InputError
from meshwright.graph.attention import unrepeat_heads
from meshwright.graph.experts import routing_experts
from meshwright.graph.functions import Functions
from meshwright.graph.graph import Graph, InputKind, Output
from meshwright.graph.originals import Originals
from meshwright.graph.origins import Origins, own_file
from meshwright.graph.recorder import Recorder
from meshwright.graph.stand_ins import Slot, setting_slots, standing_in, tensor_slots
from meshwright.ir.call import ADD, TensorType
from meshwright.ir.node import Value, consumers, producers
from meshwright.layout.placement import Layout

LOSS_SCALE = "loss scale"
"""The scalar that the backward pass starts from."""


@dataclass(frozen=True)
class Spec:
    """What a capture needs to know of a tensor.

    Attributes:
        trained: For a parameter, whether its gradient is wanted.
        rows: For part of a batch, whether dimension 0 counts the rows.
        ones: For part of a batch, that it holds nothing but ones.
    """

    kind: InputKind
    type: TensorType
    trained: bool = False
    rows: bool = False
    ones: bool = False
    mark: Layout | None = None


@dataclass(frozen=True)
class Captured:
    """A graph, and the Python attributes that running the model sets, with their new values."""

    graph: Graph
    effects: Sequence[tuple[Slot, Any]]


def capture(
    model: nn.Module,
    state: Mapping[str, Spec],
    arguments: Mapping[str, Spec],
    run: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
    *,
    backward: bool,
    around_backward: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Captured:
    """Record `run(arguments)`, which calls the model and names its results.

    `state` describes the model's own tensors by name. With `backward`, the gradients of the result
    "loss" are recorded too. The model is left as it was.
    """
    origins, originals = Origins(model), Originals(model)
    recorder = Recorder(origins)
    tape = recorder.tape
    slots, settings = tensor_slots(model), setting_slots(model)
    before = [table[key] for table, key in settings]
    fakes: dict[str, Tensor] = {}

    def fake(name: str, spec: Spec) -> Tensor:
        if spec.ones:
            return torch.ones(spec.type.shape, dtype=spec.type.dtype, device="cpu")
        tensor = recorder.blank(spec.type)
        tape.add_input(spec.kind, name, tensor, spec.rows, spec.mark)
        return tensor

    def stand_in(name: str, tensor: Tensor) -> Tensor:
        if name not in state:
            return tensor
        fakes[name] = fake(name, state[name]).requires_grad_(backward and state[name].trained)
        if isinstance(tensor, nn.Parameter):
            fakes[name]._is_param = True
        return fakes[name]

    with (
        _explaining_failures(),
        _refusing_python_randomness(),
        quiet_fake_tensors(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.set_grad_enabled(backward),
        replaying_views(),
        routing_experts(model),
        standing_in(model, stand_in),
        origins.watching(),
        recorder.recording(),
        Functions(recorder, originals.replaced_by(fakes)),
    ):
        start = {name: tape.read(tensor) for name, tensor in fakes.items()}
        trained = {name: tensor for name, tensor in fakes.items() if tensor.requires_grad}
        originals.hand_hooks_to(trained)
        results = run({name: fake(name, spec) for name, spec in arguments.items()})
        outputs = [Output("result", name, recorder.value_of(t)) for name, t in results.items()]
        effects = [
            ((table, key), table.get(key))
            for (table, key), old in zip(settings, before)
            if table.get(key) is not old and not isinstance(table.get(key), Tensor)
        ]
        for name, value in start.items():
            table, key = slots[name][0]
            outputs += _update_of(name, state[name], value, table.get(key), recorder)
        if recorder.changed_outsiders():
            raise CaptureError(
                "it changes a tensor that is not part of the model. Register that one as a buffer"
            )
        if backward:
            origins.in_backward = True
            scale = fake(LOSS_SCALE, Spec("scalar", TensorType((), results["loss"].dtype)))
            trained = {name: t for name, t in trained.items() if t.requires_grad}
            with around_backward():
                gradients = _gradients(results["loss"], scale, trained, originals)
            for name, gradient in gradients.items():
                outputs.append(Output("gradient", name, recorder.value_of(gradient)))

    inputs = tuple(tape.inputs)
    graph = Graph(inputs, (), (*outputs, *recorder.checks), recorder.constants).rebuilt(tape.nodes)
    with _explaining_failures():
        originals.refuse_aliases_in(graph)
    return Captured(separate_gradient_terms(unrepeat_heads(graph)), effects)


def _update_of(name: str, spec: Spec, start: Value, now: Any, recorder: Recorder) -> list[Output]:
    """The new value of a buffer that the forward pass wrote to, or replaced."""
    end = recorder.value_of(now) if isinstance(now, Tensor) else None
    if end is start:
        return []
    if spec.kind == "parameter":
        raise CaptureError(
            f"it changes the parameter {name} in `forward`. Leave that to the optimizer"
        )
    if end is not None and end.type == start.type:
        return [Output("update", name, end)]
    if end is not None and recorder.known(end) is not None:
        return []  # a cache that depends on shapes alone is computed anew in each step
    raise CaptureError(
        f"it replaces the buffer {name} with one of another shape or type. Keep both"
    )


def _gradients(
    loss: Tensor, scale: Tensor, trained: dict[str, Tensor], originals: Originals
) -> dict[str, Tensor]:
    """By `backward` and not `grad`, since a recomputing layer may call `backward` in its own."""
    if not loss.requires_grad or not trained:
        raise CaptureError(
            "the loss does not depend on any parameter that the optimizer trains. "
            "Look for detach(), no_grad() and requires_grad=False"
        )
    real = [leaf for leaf in _leaves(loss) if not isinstance(leaf, FakeTensor)]
    originals.refuse_parameters_among(real)
    # A tensor from outside the model must not be left with a fake gradient.
    torch.autograd.backward([loss], [scale], inputs=list(trained.values()) if real else None)
    return {name: tensor.grad for name, tensor in trained.items() if tensor.grad is not None}


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable") and not node.next_functions:
                yield node.variable


def separate_gradient_terms(graph: Graph) -> Graph:
    """Let each use of a tied weight deliver its own term, where and when it is computed.

    Before:  g = add(from_head, from_embedding);  gradient w = g
    After:   gradient w = from_head;  gradient w = from_embedding
    """
    producer, readers = producers(graph.nodes), consumers(graph.nodes)

    def terms(value: Value) -> Iterator[Value]:
        pending = [value]
        while pending:
            node = producer.get(term := pending.pop())
            if (
                node is not None
                and node.call.op == ADD
                and node.call.inputs == (term.type, term.type)
                and not node.call.kwargs
                and len(readers.get(term, [])) == (term is not value)
            ):
                pending += node.inputs
            else:
                yield term

    outputs = [
        replace(output, value=term)
        for output in graph.outputs
        for term in (terms(output.value) if output.kind == "gradient" else [output.value])
    ]
    return graph.rebuilt(graph.nodes, outputs)


@contextmanager
def _refusing_python_randomness() -> Iterator[None]:
    def state() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = state()
    yield
    if state() != before:
        raise CaptureError(
            "it draws from Python's or NumPy's random generator, and a graph would repeat that "
            'one draw for ever. Draw with torch, or use mode="dynamic"'
        )


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) and not isinstance(error, CaptureError):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if own_file(f.filename)]
        frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
        where = ""
        if frames:
            where = f"\n  at {own_file(frames[-1].filename)}:{frames[-1].lineno}: {frames[-1].line}"
        cause = str(error)
        if not isinstance(error, CaptureError):
            cause = (
                f"it raises {type(error).__name__}: {cause.strip().rstrip('.')}. Check that it "
                'runs on one device with this batch. If it does, use mode="dynamic"'
            )
        raise CaptureError(f"cannot capture the model: {cause}.{where}") from error
