"""The stored form of a Plan. docs/plans.md describes it."""

import json
from collections.abc import Hashable
from typing import Any, TypeVar

from meshwright.errors import InputError, ShardingError
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, placement_from_json, placement_to_json
from meshwright.planner.decisions import Decisions, OperationPlan, ParameterPlan

FORMAT, VERSION = "meshwright plan", 1
T = TypeVar("T", bound=Hashable)


def _number(item: T, table: dict[T, int]) -> int:
    return table.setdefault(item, len(table))


def dump_plan(plan: Decisions) -> str:
    meshes, layouts = {plan.mesh: 0}, dict[Layout, int]()
    modules, operations = dict[str, int](), dict[OperationPlan, int]()

    def layout(item: Layout) -> dict[str, Any]:
        placements = list(map(placement_to_json, item.placements))
        return {"mesh": _number(item.mesh, meshes), "placements": placements}

    def numbers(items: tuple[Layout, ...]) -> list[int]:
        return [_number(item, layouts) for item in items]

    parameters = {
        name: {
            "shape": p.shape,
            "stored": layout(p.stored),
            "gradient": layout(p.gradient),
            "stage": p.stage,
            "reason": p.reason,
        }
        for name, p in plan.parameters.items()
    }
    graph = {
        "fingerprint": plan.graph,
        "inputs": numbers(plan.inputs),
        "nodes": [
            [_number(module, modules), _number(operation, operations)]
            for module, operation in zip(plan.modules, plan.operations)
        ],
        "modules": list(modules),
        "operations": [
            [o.op, o.phase, o.shapes, numbers(o.arriving), numbers(o.inputs), numbers(o.outputs)]
            for o in operations
        ],
        "layouts": list(map(layout, layouts)),
    }
    grids = [{"axes": mesh.names, "shape": mesh.shape, "ranks": mesh.ranks} for mesh in meshes]
    header = {"format": FORMAT, "version": VERSION}
    return json.dumps({**header, "meshes": grids, "parameters": parameters, "graph": graph})


def load_plan(text: str | bytes) -> Decisions:
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] != VERSION:
            raise InputError(
                f"the plan has version {data['version']!r}, and this meshwright reads version "
                f"{VERSION}. Upgrade meshwright."
            )
        return _plan_from(data)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"this is not a plan: {cause}. Give the text of Plan.to_json()."
        ) from error


def _plan_from(data: Any) -> Decisions:
    meshes = [
        Mesh(tuple(item["axes"]), tuple(item["shape"]), tuple(item["ranks"]))
        for item in data["meshes"]
    ]
    for mesh in meshes:
        if len({*mesh.ranks} & {*meshes[0].ranks}) != len(Mesh.of(mesh.sizes).ranks):
            raise ValueError(f"the ranks of its mesh {mesh} do not fit")

    def layout(item: Any) -> Layout:
        return Layout(meshes[item["mesh"]], tuple(map(placement_from_json, item["placements"])))

    parameters = {
        name: ParameterPlan(
            tuple(p["shape"]), layout(p["stored"]), layout(p["gradient"]), p["stage"], p["reason"]
        )
        for name, p in data["parameters"].items()
    }
    for name, parameter in parameters.items():
        parameter.stored.check(parameter.shape, name)
        if parameter.gradient.reduced() != parameter.stored:
            raise ShardingError(
                f"the plan places the gradient of {name} unlike the parameter. Give it the same "
                'placements, with "partial" allowed where the parameter has "replicate".'
            )
    if "graph" not in data:
        return Decisions(meshes[0], parameters)
    graph = data["graph"]
    layouts = list(map(layout, graph["layouts"]))

    def numbered(numbers: list[int]) -> tuple[Layout, ...]:
        return tuple(layouts[number] for number in numbers)

    operations = [
        OperationPlan(op, phase, tuple(map(tuple, shapes)), *map(numbered, around))
        for op, phase, shapes, *around in graph["operations"]
    ]
    return Decisions(
        meshes[0],
        parameters,
        graph["fingerprint"],
        numbered(graph["inputs"]),
        tuple(graph["modules"][module] for module, _ in graph["nodes"]),
        tuple(operations[operation] for _, operation in graph["nodes"]),
    )
