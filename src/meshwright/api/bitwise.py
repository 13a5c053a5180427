"""What decides the bits of a run with `Strategy(bitwise=True)`, and what such a run refuses."""

import math
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from meshwright.api.specification import Specification
from meshwright.backends.matmul import processor
from meshwright.comm.transport import Transport, digest
from meshwright.compiler.whole_micro_batches import AXIS
from meshwright.errors import InputError, ShardingError, UnsupportedError
from meshwright.ir.graph import Graph
from meshwright.ir.node import structure
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import SUMMED
from meshwright.planner.plan import Plan
from meshwright.program.program import Program, Share, Start
from meshwright.runtime.inductor import is_worth_compiling
from meshwright.version import VERSION

_LAYOUT_FIELDS = (
    *("micro_batches", "sharding_stage", "sharding_degree", "schedule", "virtual_stages"),
    *("pipeline_cuts", "offload_optimizer", "offload_activations", "bitwise", "cuda_graphs"),
)
"""Those of `Strategy` that change no bit. All others count, and so will new ones."""
_COPIES = ("mw.take", "mw.join", "mw.filled")
_EXAMPLE = "rows and shapes of the example batch"
PROGRAMS, ROWS = "checksum of the kernels' calls", "rows in a micro-batch"


def check_model(spec: Specification, mesh: Mesh, given: Plan | None) -> None:
    for name in (name for name, types in spec.types.items() if types.master.is_complex):
        raise UnsupportedError(f"bitwise cannot sum the complex gradients of {name}. Leave it out.")
    for name, planned in given.parameters.items() if given and mesh.sizes.get(AXIS, 1) > 1 else ():
        placements = dict(zip(planned.gradient.mesh.names, planned.gradient.placements))
        if placements.get(AXIS) != SUMMED:
            raise ShardingError(
                f'bitwise sums every gradient over "{AXIS}", and the plan does not sum that of '
                f"{name}. Leave out `plan` to have a new one made."
            )


def refuse_accumulation() -> None:
    raise InputError(
        "bitwise does not add up several batches in one step. Give them as one batch, with "
        "micro_batches, or leave out bitwise."
    )


def what_decides_bits(
    spec: Specification, mesh: Mesh, graph: Graph, rows: int, program: Program, transport: Transport
) -> dict[str, Any]:
    """Beside the model, the optimizer, the seed and the data. Every rank calls this."""
    on_gpu = transport.device.type == "cuda"
    device = torch.cuda.get_device_name(transport.device) if on_gpu else processor()
    compiles = spec.strategy.compile and transport.compiles
    gathered = transport.gather_object((device, {*map(digest, _calls(program, compiles))}))
    strategy = {k: v for k, v in vars(spec.strategy).items() if k not in _LAYOUT_FIELDS}
    strategy = {k: list(v) if isinstance(v, tuple) else v for k, v in strategy.items()}
    if strategy["clip_grad_norm"] == math.inf:
        strategy["clip_grad_norm"] = None
    found = {
        "device": ", ".join(sorted({name for name, _ in gathered})),
        "meshwright": VERSION,
        "torch": str(torch.__version__),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "TF32": on_gpu and [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32],
        **{axis: mesh.sizes.get(axis, 1) for axis in ("tp", "cp", "ep")},
        ROWS: _rows_of_a_micro_batch(graph, rows, mesh),
        _EXAMPLE: [
            rows,
            *map(list, sorted({i.value.shape for i in graph.inputs if i.kind == "batch"})),
        ],
        **strategy,
        "compile": compiles,
        PROGRAMS: f"{digest(sorted(set().union(*(calls for _, calls in gathered)))):x}",
    }
    return transport.broadcast_object(found)


def _rows_of_a_micro_batch(graph: Graph, rows: int, mesh: Mesh) -> int:
    return -(-rows // (mesh.sizes.get("ep", 1) * graph.micro_batches))


def _calls(program: Program, compiles: bool) -> Iterator[str]:
    """Each compiled graph, each other call, and each sum among the ranks of one micro-batch."""
    for graph in program.graphs():
        if compiles and is_worth_compiling(graph):
            yield repr(structure(graph.nodes))
        else:
            yield from (node.call.key for node in graph.nodes if node.call.op not in _COPIES)
    for each in program.exchanges():
        if isinstance(each, Start) and not isinstance(each, Share) and each.collective.reduces:
            yield from (f"{each.axis} {shape}" for shape in each.merged or each.collective.sent)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """In words. The kernels' calls follow from the rest, so they are named only if that agrees.

    They and the rows are those for the example batch, which may be another in each start.
    """
    mine, other = ours[_EXAMPLE], theirs[_EXAMPLE]
    unknown = [_EXAMPLE, *[PROGRAMS] * (mine != other), *[ROWS] * (mine[0] != other[0])]
    keys = [key for key in ours if key not in unknown and theirs.get(key, ours[key]) != ours[key]]
    keys = [key for key in keys if key != PROGRAMS] or keys
    return "; ".join(f"{key} was {theirs[key]} and is {ours[key]}" for key in keys)
