"""Solved plans on disk. The cache only saves time: an entry that cannot be used is solved again."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.files import write_cache_file
from meshwright.host import cache_folder
from meshwright.ir.equivalence import value_hashes
from meshwright.ir.graph import Graph
from meshwright.planner.plan import Plan
from meshwright.source_digest import source_digest


def _path(question: str) -> Path:
    """The name depends on the code that decides plans, so an upgrade never gets an old answer."""
    digest = hashlib.sha256((source_digest("planner", "rules") + question).encode()).hexdigest()
    return cache_folder() / "plans" / f"{digest[:40]}.json"


class CachedPlan:
    """The place of a graph's plan. Graphs whose nodes differ only in their order have the same.

    The plan is stored with its inputs and nodes in an order that depends on what they compute.
    """

    def __init__(self, graph: Graph, request: object) -> None:
        hashes, self._fingerprint = value_hashes(graph), graph.fingerprint
        inputs = [(hashes[i.value], i.name, str(i.mesh)) for i in graph.inputs]
        nodes = [
            (
                hashes[n.outputs[0]],
                n.call.key,
                n.phase,
                n.origin.module,
                n.origin.block,
                n.stage,
                str(n.mesh),
            )
            for n in graph.nodes
        ]
        outputs = [(hashes[o.value], o.kind, o.name * (o.kind != "check")) for o in graph.outputs]
        described = sorted(inputs), sorted(nodes), sorted(outputs), graph.micro_batches
        self._path = _path(f"{described} {request}")
        self._orders = _sorting(inputs), _sorting(nodes)

    def recall(self) -> Plan | None:
        with suppress(OSError, InputError, IndexError):
            plan = Plan.from_json(self._path.read_bytes())
            return replace(_permuted(plan, *map(_sorting, self._orders)), graph=self._fingerprint)
        return None

    def remember(self, plan: Plan) -> None:
        write_cache_file(self._path, _permuted(plan, *self._orders).to_json())


def _sorting(keys: Sequence[Any]) -> list[int]:
    """The permutation that sorts the keys. For a permutation, that is its inverse."""
    return sorted(range(len(keys)), key=keys.__getitem__)


def _permuted(plan: Plan, inputs: Sequence[int], nodes: Sequence[int]) -> Plan:
    return replace(
        plan,
        inputs=tuple(plan.inputs[index] for index in inputs),
        modules=tuple(plan.modules[index] for index in nodes),
        operations=tuple(plan.operations[index] for index in nodes),
    )
