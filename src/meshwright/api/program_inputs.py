"""From a call's tensors to the inputs of this rank's Program."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from meshwright._torch import without_autocast
from meshwright.api.batch import Part
from meshwright.comm.transport import Transport
from meshwright.ir.masks import UNKNOWN
from meshwright.program.program import HostInput, Port, Program
from meshwright.runtime.inductor import interpreted

_CPU = torch.device("cpu")


def given_ports(program: Program) -> list[Port]:
    """Those that the caller has a tensor for. The host computes the others from these."""
    return [port for port in program.inputs if port.kind != "host"]


def local_inputs(
    program: Program, parts: Sequence[Part], transport: Transport
) -> dict[int, Tensor]:
    """By their slots. `parts` has one for each given port. Every rank calls this."""
    given = list(zip(given_ports(program), parts))
    pieces = [(port.slot, part.in_layout(port.layout, transport)) for port, part in given]
    named = {(port.kind, port.name): part for port, part in given}
    for port in program.inputs:
        if port.on_host is not None:
            pieces.append((port.slot, _spans(port.on_host, named, transport.rank)))
    return {slot: piece for slot, piece in pieces if slot is not None}


def _spans(recipe: HostInput, parts: Mapping[tuple[str, str], Part], rank: int) -> Tensor:
    """They are unknown if a source is on the device, or in another rank's rows."""
    tensors = []
    for (kind, name, region), value in zip(recipe.sources, recipe.graph.inputs):
        part = parts.get((kind, name))
        if part is None or (tensor := part.on_host(region, rank)) is None:
            (spans,) = recipe.graph.outputs
            return torch.full(spans.shape, UNKNOWN, dtype=spans.type.dtype, device=_CPU)
        tensors.append(tensor.to(value.type.dtype))
    with torch.no_grad(), without_autocast():
        return interpreted(recipe.graph, _CPU)("aten", *tensors)[0]
