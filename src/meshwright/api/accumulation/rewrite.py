"""The graph in which one batch computes its terms of the loss and the gradients of several.

Before:  loss = sum(errors) / sum(mask) + sum(logits) / 48 + decay
After:   loss = sum(errors) / [count 0] + sum(logits) / [number 0] + decay * [share]

The new inputs are the totals over all batches, and one over the number of batches. The backward
pass reads them too. Buffers, checks and the tensors that the Python keeps see the batch alone.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshwright.api.accumulation.row_sums import RowSums
from meshwright.api.accumulation.sites import Argument, Site, Sites, refusal
from meshwright.capture.captured import Captured
from meshwright.ir.call import CAST, FIRST, Call, Operand, TensorType
from meshwright.ir.graph import Input, Output
from meshwright.ir.node import Node, Value, depending_on, needed_for, producers
from meshwright.layout.placement import REPLICATED, Pending, Placement

SHARE = "share of a batch"
_WITH_TENSORS = ("mul", "div", "add", "sub", "rsub")


@dataclass(frozen=True, eq=False)
class Rewritten:
    """
    Attributes:
        totals: The new inputs that are totals, by the count or the number that each stands for.
        counts: This batch's own term of each count, with the nodes that compute it.
        count_inputs: What those nodes read.
        late: The nodes that compute `late_results` from `parts`, which the graph gives as results.
        results: How each result of the graph lies over the batches.
    """

    captured: Captured
    totals: Mapping[Site | Argument, Input]
    share: Input
    counts: Mapping[Site, tuple[Value, Sequence[Node]]]
    count_inputs: Sequence[Input]
    late: Sequence[Node]
    parts: Mapping[str, Value]
    late_results: Mapping[str, Value]
    results: Mapping[str, Placement]


def rewritten(sites: Sites, sums: RowSums, growing: Collection[Argument]) -> Rewritten:
    """`growing` are the Python numbers that change with the number of rows."""
    known = sites.nodes.keys() | sites.outputs.keys()
    for site in (*sums.counts, *(site for site, _ in (*sums.shared, *sums.late, *growing))):
        if site not in known:
            raise refusal(f"{site} computes otherwise for another number of rows")
    return _Rewriter(sites, sums, growing).result()


class _Rewriter:
    """It copies each node whose result changes. `new` has the copy's value for the original's."""

    def __init__(self, sites: Sites, sums: RowSums, growing: Collection[Argument]) -> None:
        self.sites, self.sums = sites, sums
        self.share = Input("constant", SHARE, Value(TensorType((), torch.float32)))
        if any(i.value.type.dtype == torch.float64 for i in sites.inputs if i.kind == "parameter"):
            self.share = replace(self.share, value=Value(TensorType((), torch.float64)))
        self.totals: dict[Site | Argument, Input] = {}
        self.own: dict[Site, Value] = {}
        self.new: dict[Value, Value] = {}
        self.complete: dict[Value, tuple[Value, Placement]] = {}
        self.nodes: list[Node] = []
        self.producer = producers(sites.captured.graph.nodes)
        positions: dict[Site, list[int]] = {}
        for site, position in sorted(growing):
            if site in sites.outputs:
                raise refusal(f"{site} is a Python number that grows with the rows", "Sum a tensor")
            positions.setdefault(site, []).append(position)
        site_of = {node: site for site, node in sites.nodes.items()}
        for node in sites.captured.graph.nodes:
            self.nodes.append(node)
            if node in site_of:
                self._copy(site_of[node], node, positions.get(site_of[node], []))

    def _emit(self, beside: Node, call: Call, *inputs: Value) -> Value:
        self.nodes.append(node := beside.beside(call, inputs))
        return node.outputs[0]

    def _cast(self, beside: Node, value: Value, dtype: torch.dtype) -> Value:
        if value.type.dtype == dtype:
            return value
        types = (value.type,), (TensorType(value.shape, dtype),)
        return self._emit(beside, Call(CAST, (FIRST,), {"dtype": dtype}, *types), value)

    def _binary(
        self, beside: Node, op: str, first: Value, second: Value, result: TensorType, **options: Any
    ) -> Value:
        """It computes in the type of `second`, as a kernel does with a Python number."""
        first = self._cast(beside, first, second.type.dtype)
        types = (first.type, second.type), (TensorType(result.shape, second.type.dtype),)
        call = Call(op, (FIRST, Operand(1)), options, *types)
        return self._cast(beside, self._emit(beside, call, first, second), result.dtype)

    def _shared(self, beside: Node, value: Value) -> Value:
        return self._binary(beside, "aten.mul.Tensor", value, self.share.value, value.type)

    def _total(self, key: Site | Argument, type: TensorType) -> Value:
        self.totals[key] = Input("constant", f"total {len(self.totals)}", Value(type))
        return self.totals[key].value

    def _copy(self, site: Site, node: Node, positions: Sequence[int]) -> None:
        call, inputs = node.call, [self.new.get(value, value) for value in node.inputs]
        for index, value in enumerate(inputs):
            if (site, index) in self.sums.shared:
                inputs[index] = self._shared(node, value)
            elif (site, index) in self.sums.late:
                inputs[index] = Value(value.type)
                self.complete[inputs[index]] = value, Pending(self.sums.late[site, index])
        outputs: Sequence[Value] = ()
        for position in positions:
            item, result = (*call.args, *call.kwargs.values())[position], node.outputs[0].type
            if isinstance(item, Operand) and not inputs[item.index].shape:
                inputs[item.index] = self._total((site, position), inputs[item.index].type)
            elif call.name in _WITH_TENSORS and (position, len(call.args), len(inputs)) == (
                1,
                2,
                1,
            ):
                is_real = result.dtype.is_floating_point
                dtype = torch.promote_types(result.dtype, torch.float32) if is_real else torch.int64
                total = self._total((site, position), TensorType((), dtype))
                op = f"aten.{call.name}.Tensor{'_mode' * ('rounding_mode' in call.kwargs)}"
                outputs = [self._binary(node, op, inputs[0], total, result, **call.kwargs)]
            else:
                raise refusal(
                    f"{site} takes a number that grows with the rows", "Divide by that instead"
                )
        if not outputs and tuple(inputs) != node.inputs:
            self.nodes.append(copy := node.beside(call, inputs))
            outputs = copy.outputs
        if site in self.sums.counts:
            (self.own[site],) = outputs or node.outputs
            outputs = [self._total(site, self.own[site].type)]
        self.new.update(zip(node.outputs, outputs))

    def result(self) -> Rewritten:
        captured, graph = self.sites.captured, self.sites.captured.graph
        late = depending_on(self.complete, self.nodes)
        outputs, late_results = list[Output](), {}
        for site, output in self.sites.outputs.items():
            value = self.new.get(output.value, output.value)
            if (site, 0) in self.sums.shared:
                beside = self.producer.get(output.value) or graph.nodes[-1]
                value = self._shared(replace(beside, phase="backward"), value)
            if value in late:
                late_results[output.name] = value
            else:
                outputs.append(replace(output, value=value))
        late_nodes = [
            n for n in needed_for(late_results.values(), self.nodes) if n.outputs[0] in late
        ]
        read = dict.fromkeys(value for node in late_nodes for value in node.inputs)
        parts, results = dict[str, Value](), dict(self.sums.results)
        for value in (value for value in read if value in self.complete or value not in late):
            parts[name := f"part {len(parts)} of the results"] = value
            source, results[name] = self.complete.get(value, (value, REPLICATED))
            outputs.append(Output("result", name, source))
        outputs += (o for o in graph.outputs if o.kind in ("update", "check"))
        inputs = [*graph.inputs, *self.totals.values(), self.share]
        counts = {site: (own, needed_for([own], self.nodes)) for site, own in self.own.items()}
        read = dict.fromkeys(v for _, nodes in counts.values() for n in nodes for v in n.inputs)
        return Rewritten(
            replace(captured, graph=graph.rebuilt(self.nodes, outputs, inputs)),
            self.totals,
            self.share,
            counts,
            [each for each in graph.inputs if each.value in read],
            late_nodes,
            parts,
            late_results,
            results,
        )
