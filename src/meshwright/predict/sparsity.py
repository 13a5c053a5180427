"""What a batch's own numbers let a step skip: ignored labels, and keys that a mask hides.

Both are computed on the host, from the part of the Graph that reads the batch and no weight.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy as np
from torch import Tensor

from meshwright.capture.recording.host_values import computed, reads_only
from meshwright.compiler.uncounted_rows import picks_a_class
from meshwright.ir.chunks import FEWEST_CLASSES
from meshwright.ir.graph import Graph, Output
from meshwright.ir.node import Value, producers


class Sparsity:
    """`numbers_of` gives a tensor of the batch by its name. Nothing is computed until it is asked.

    Attributes:
        visible: `visible(formula, tile)` gives, for the mask with that formula, the scores that a
            kernel with such tiles of keys computes, over those that the mask's band leaves it.
    """

    def __init__(self, graph: Graph, numbers_of: Callable[[str], Tensor]) -> None:
        self._graph, self._numbers_of = graph, numbers_of
        self.visible = cache(self._visible)

    @cached_property
    def counted(self) -> float:
        """The share of the rows of logits that have a label."""
        found = map(self._numbers, set(self._labels()))
        return max((1.0 if x is None else float(np.mean(x >= 0)) for x in found), default=1.0)

    def _labels(self) -> Iterator[Value]:
        producer = producers(self._graph.nodes)
        for node in (node for node in self._graph.nodes if node.call.name == "eq"):
            if node.outputs[0].shape[-1:] >= (FEWEST_CLASSES,):
                yield from (value for value in node.inputs if picks_a_class(node, value, producer))

    def _visible(self, formula: str, tile: int) -> float:
        for node in (node for node in self._graph.nodes if node.call.op == "mw.attention"):
            if isinstance(mask := node.call.args[-3], tuple) and mask[0] == formula:
                if (spans := self._numbers(node.inputs[mask[2].index])) is None:
                    break
                keys = node.inputs[1].shape[2]
                before, after = (keys if n is None else n for n in mask[1] or (None, None))
                queries = np.arange(keys)
                first, stop = (np.clip(queries + n, 0, keys) for n in (-before, after + 1))
                rows = spans.reshape(-1, *spans.shape[-2:])
                own = np.mean([_keys_computed(row[:, 0], row[:, 1], tile) for row in rows])
                return min(float(own / _keys_computed(first, stop, tile)), 1.0)
        return 1.0

    def _numbers(self, value: Value) -> np.ndarray | None:
        """None if they depend on more than the batch."""
        graph = self._graph
        query = graph.rebuilt(graph.nodes, [Output("result", "", value)])
        given = {i.value for i in query.inputs if i.kind == "batch" or i.name in graph.constants}
        if not reads_only(query, given):
            return None
        return computed(query, lambda source: self._numbers_of(source.name), {})[0].numpy()


def _keys_computed(first: np.ndarray, stop: np.ndarray, tile: int) -> float:
    """For the mean query, which sees the keys from `first` to `stop`.

    A kernel takes whole tiles of them, but none beyond the end of the query's document.
    """
    ends = np.zeros(first.max() + 1, stop.dtype)
    np.maximum.at(ends, first, stop)
    in_tiles = -(-(stop - first) // tile) * tile
    return float(np.minimum(in_tiles, ends[first] - first).clip(0).mean())
