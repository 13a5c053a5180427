"""Starting weights, shard by shard: from files, or for a meta model from its own initialisation.

That is captured as a graph, with our layout-independent random numbers.
A rank then computes, through the rules, just the rows and columns that it stores.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import replacing_truncated_normal
from meshwright.api.specification import Specification
from meshwright.capture.capture import capture
from meshwright.capture.captured import TensorSpec
from meshwright.capture.interpreter import Subject
from meshwright.capture.marks import drawing_as
from meshwright.checkpoint.pretrained import Location, locate_weights, pretrained_sources
from meshwright.comm.transport import Transport
from meshwright.errors import CaptureError, ShardLoadError
from meshwright.introspection.python_state import leaving_no_trace
from meshwright.ir.call import TensorType
from meshwright.ir.graph import Graph
from meshwright.ir.node import Value, depending_on, producers
from meshwright.layout import pieces
from meshwright.layout.placement import Region, whole
from meshwright.layout.random import draw_key
from meshwright.rules.local import input_regions, local_call
from meshwright.runtime.store import Source


@dataclass(frozen=True)
class DerivedWeights:
    """The start of a model that was made from a plain one, by adding an adapter or a copy.

    Attributes:
        make_plain: Builds the plain model on the meta device.
        location: The plain model's weights. With None, it is initialised.
        origins: For each tensor, its name in the plain model, or else its values.
    """

    make_plain: Callable[[], nn.Module]
    location: Location | None
    origins: Mapping[str, str | Source]


StartingWeights = Location | DerivedWeights | None


def located(weights: StartingWeights, transport: Transport) -> StartingWeights:
    """With the files on this host. Every rank calls this."""
    if isinstance(weights, DerivedWeights):
        return replace(weights, location=locate_weights(weights.location, transport))
    return locate_weights(weights, transport)


def starting_values(
    spec: Specification, weights: StartingWeights, seed: int, device: torch.device
) -> dict[str, Source]:
    """For each tensor that does not start from what the model holds, where its values come from."""
    if isinstance(weights, DerivedWeights):
        plain = Specification(weights.make_plain(), None, None, None, spec.strategy)
        values = starting_values(plain, weights.location, seed, device)
        return {
            name: values[origin] if isinstance(origin, str) else origin
            for name, origin in weights.origins.items()
            if not isinstance(origin, str) or origin in values
        }
    sources: dict[str, Source] = {}
    if weights is not None:
        names = {id(spec.tensor(name)): name for name in spec.slots}
        aliases: dict[str, list[str]] = {}
        with leaving_no_trace(spec.model):
            saved = spec.model.state_dict(keep_vars=True)
        for key, tensor in saved.items():
            if id(tensor) in names:
                aliases.setdefault(names[id(tensor)], []).append(key)
        types = {name: TensorType.of(spec.tensor(name)) for name in aliases}
        with leaving_no_trace(spec.model):
            sources = pretrained_sources(weights, spec.model, types, aliases)
    if blank := [name for name in spec.slots if spec.tensor(name).is_meta and name not in sources]:
        initialiser = _Initialiser(spec, seed, device)
        sources |= {name: initialiser.source(name) for name in blank}
    return sources


class _Initialiser:
    def __init__(self, spec: Specification, seed: int, device: torch.device) -> None:
        self._spec, self._seed, self._device = spec, seed, device
        self._graph = _captured(spec)
        self._producer = producers(self._graph.nodes)
        self._inputs = {source.value: source for source in self._graph.inputs}
        self._values = {o.name: o.value for o in self._graph.outputs if o.kind == "update"}
        on_meta = {name for name in spec.slots if spec.tensor(name).is_meta}
        blank = (value for value, source in self._inputs.items() if source.name in on_meta)
        self._unknown = depending_on(blank, self._graph.nodes)
        self._current = ""
        self._wholes: dict[Value, Tensor] = {}

    def source(self, name: str) -> Source:
        if name not in self._values or self._values[name] in self._unknown:
            raise ShardLoadError(
                f"{name} is on the meta device, and no `reset_parameters` or `init_weights` of "
                "the model sets all of it. Set it in one, or build the model with real weights."
            )
        return partial(self._part_of, name)

    def _part_of(self, name: str, region: Region) -> Tensor:
        if name != self._current:
            self._current, self._wholes = name, {}
        return self._compute(self._values[name], region)

    def _compute(self, value: Value, region: Region) -> Tensor:
        if value in self._wholes:
            return pieces.take(self._wholes[value], region)
        if value in self._inputs:
            return pieces.take(self._input(value), region)
        node = self._producer[value]
        regions = input_regions(node.call, region) if len(node.outputs) == 1 else None
        if regions is not None:
            call = local_call(node.call, regions, [region])
            reads = [] if call.op == "mw.filled" else list(map(self._compute, node.inputs, regions))
            return call.evaluate(reads, self._device)[0]
        reads = [self._compute(operand, whole(operand.shape)) for operand in node.inputs]
        self._wholes.update(zip(node.outputs, node.call.evaluate(reads, self._device)))
        return pieces.take(self._wholes[value], region)

    def _input(self, value: Value) -> Tensor:
        source = self._inputs[value]
        if source.kind == "random":
            return torch.tensor(draw_key(self._seed, -1, source.name), device=self._device)
        constants: Mapping[str, Tensor] = self._graph.constants
        found = (
            constants[source.name] if source.kind == "constant" else self._spec.tensor(source.name)
        )
        return found.detach().to(self._device, value.type.dtype)


def _captured(spec: Specification) -> Graph:
    types = {
        name: TensorType(spec.shapes[name], kinds.master) for name, kinds in spec.types.items()
    }
    types |= {name: spec.buffer_type(name) for name in spec.buffers}
    state = {name: TensorSpec("buffer", type) for name, type in types.items()}

    def run(_: object) -> dict[str, Tensor]:
        with _truncated_normal_without_rejection():
            _initialise(spec.model)
        return {}

    try:
        return capture(spec.model, Subject(state, {}, backward=False), run)
    except CaptureError as error:
        cause = str(error).removeprefix("cannot capture the model: ").split(". Use mode=")[0]
        raise ShardLoadError(
            f"cannot initialise a model from the meta device: {cause}. Give it real weights."
        ) from error


def _initialise(model: nn.Module) -> None:
    """Parts before their parents, as constructors do it: a parent may override what a part set."""
    modules = {module: path for path, module in model.named_modules()}

    def visit(module: nn.Module, owner: Any) -> None:
        # A transformers model initialises each of its modules in one method.
        owner = module if hasattr(module, "_init_weights") else owner
        path = modules.pop(module)
        for child in module.children():
            if child in modules:
                visit(child, owner)
        with drawing_as(path):
            for name in ("reset_parameters", "_reset_parameters"):
                getattr(module, name, lambda: None)()
            if owner is not None:
                owner._init_weights(module)
            elif custom := getattr(
                module, "init_weights", getattr(module, "initialize_weights", None)
            ):
                custom()

    visit(model, None)


@contextmanager
def _truncated_normal_without_rejection() -> Iterator[None]:
    """Torch draws until every element is in range, a loop that a graph cannot hold."""

    def by_inverse(
        tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Tensor:
        low, high = (math.erf((edge - mean) / std / math.sqrt(2)) for edge in (a, b))
        drawn = torch.empty_like(tensor).uniform_(low, high, generator=generator)
        return tensor.copy_((drawn.erfinv() * std * math.sqrt(2) + mean).clamp(a, b))

    with replacing_truncated_normal(by_inverse):
        yield
