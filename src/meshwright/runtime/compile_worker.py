"""The process that compiles local graphs for symbolic sizes, while the training goes on.

A thread would not do: the compiler holds the GIL, and sets torch's generators and global patches.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from pickle import load
from typing import Any, NamedTuple

import torch
from torch import Tensor

import meshwright.ir.ctc  # noqa: F401, for its operations
from meshwright import _torch
from meshwright.backends.registry import backend_of
from meshwright.program.program import LocalGraph
from meshwright.runtime.symbolic_sizes import Formulas, form_and_numbers, with_numbers

Order = tuple[int, ...]
"""A tensor's dimensions, from the innermost in memory outwards, less those of size 1."""


def order_of(tensor: Tensor) -> Order:
    """A broadcast dimension counts as outermost: the code's next caller may fill it."""
    dims = (dim for dim in reversed(range(tensor.ndim)) if tensor.shape[dim] > 1)
    return tuple(sorted(dims, key=lambda dim: tensor.stride(dim) or math.inf))


def strides_in(order: Order, shape: Sequence[Any]) -> tuple[Any, ...]:
    """Those of a dense tensor. A dimension of size 1 gets the one that torch would give it."""
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    for dim in reversed(range(len(shape))):
        if type(shape[dim]) is int and shape[dim] == 1:
            strides[dim] = strides[dim + 1] * shape[dim + 1] if dim + 1 < len(shape) else 1
    return tuple(strides)


class Job(NamedTuple):
    """Its code goes to `path`, and beside that the compiler's conditions or its error."""

    graph: LocalGraph
    formulas: Formulas
    orders: Sequence[Order]
    kernel: str
    path: Path

    @property
    def conditions(self) -> Path:
        return self.path.with_suffix(".conditions")

    @property
    def error(self) -> Path:
        return self.path.with_suffix(".error")


def compile_job(job: Job, device: torch.device) -> None:
    graph, formulas, free = job.graph, job.formulas, len(job.formulas.free)

    def sized(symbols: Sequence[Any]) -> Any:
        numbers = iter(formulas.numbers(symbols))
        return with_numbers(graph, lambda _: next(numbers))

    def inputs(symbols: Sequence[Any]) -> list[Tensor]:
        return [
            torch.empty_strided(shape, strides_in(order, shape), dtype=v.type.dtype, device=own)
            for v, shape, order, own in zip(
                graph.inputs, sized(symbols)[0], job.orders, graph.devices(device)
            )
        ]

    def function(*args: Any) -> list[Tensor]:
        known = dict(zip(graph.inputs, args[free:]))
        for node, call in zip(graph.nodes, sized(args[:free])[1]):
            operands = [known[value] for value in node.inputs]
            if call.args[1:] and isinstance(call.args[1], Tensor):  # a factor that varies
                bound, options = call.bind(operands, device)
                results = [getattr(torch, call.name)(*bound, **options).to(call.outputs[0].dtype)]
            else:
                results = call.evaluate(operands, device, job.kernel)
            known.update(zip(node.outputs, results))
        return [known[value] for value in graph.outputs]

    numbers, options = form_and_numbers(graph)[1], backend_of(device.type).inductor_options
    hints = [numbers[position] for position in formulas.free]
    # Part of the conditions, as a killed process or a full disk leaves, would admit wrong sizes.
    unfinished = job.path.with_suffix(".part")
    code, conditions = _torch.compile_for_symbols(function, hints, inputs, options)
    code.save(path=str(job.path))
    unfinished.write_text(conditions)
    unfinished.rename(job.conditions)


def main() -> None:
    """The jobs come as the standard input, in a file with no name, from the parent."""
    jobs, device, threads, is_deterministic = load(sys.stdin.buffer)
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(is_deterministic)
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    for job in jobs:
        try:
            with torch.no_grad():
                compile_job(job, device)
        except Exception as error:
            job.error.write_text(repr(error).partition("\\n")[0][:300])
