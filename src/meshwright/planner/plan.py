"""The Plan: a mesh and placements for each parameter and for each value of a graph."""

import difflib
import re
from typing import Any

from meshwright.errors import InputError
from meshwright.ir.flops import multiply_adds
from meshwright.ir.text import format_table
from meshwright.layout.cuts import merged
from meshwright.layout.placement import Layout, Shape, describe
from meshwright.layout.routes import route
from meshwright.planner.decisions import Decisions, OperationPlan
from meshwright.planner.plan_json import dump_plan, load_plan


class Plan(Decisions):
    """Where each parameter and each value lives. It prints as a table of the parameters."""

    def placements(self) -> list[dict[str, Any]]:
        """A row for each parameter, ready for JSON."""
        return [
            {
                "name": name,
                "shape": list(plan.shape),
                "stage": plan.stage,
                "ranks": list(plan.stored.mesh.ranks),
                "placements": _by_axis(plan.stored, plan.shape),
            }
            for name, plan in self.parameters.items()
        ]

    def __str__(self) -> str:
        groups: dict[tuple[Any, ...], list[str]] = {}
        for name, plan in self.parameters.items():
            key = (re.sub(r"\d+", "*", name), plan.shape, plan.stored, plan.stage)
            groups.setdefault(key, []).append(name)
        meshes = [plan.stored.mesh for plan in self.parameters.values()]
        axes = list(dict.fromkeys(a for mesh in meshes for a in mesh.names if a != "pp"))
        staged = len(set(meshes)) > 1
        rows = []
        for (_, shape, stored, stage), names in groups.items():
            words = _by_axis(stored, shape)
            where = [stage, _ranges(stored.mesh.ranks)] if staged else []
            rows.append(
                [_merged_name(names), list(shape), *(words.get(a, "") for a in axes), *where]
            )
        header = ["parameter", "shape", *axes, *(["stage", "ranks"] if staged else [])]
        return f"Plan on the mesh {self.mesh}\n{format_table(header, rows)}"

    def explain(self, name: str) -> str:
        """Why a parameter is placed as it is, or what a module computes and communicates."""
        module = name.rpartition(".")[0] if name in self.parameters else name
        lines = []
        for other, plan in self.parameters.items():
            if other == name or _is_under(other, name):
                lines.append(f"{other} {list(plan.shape)}: {in_words(plan.stored, plan.shape)}")
                lines.append(f"  why: {plan.reason}")
                lines.append(f"  gradient: {in_words(plan.gradient, plan.shape)}")
        for path, operation in zip(self.modules, self.operations):
            if path == module or (module == name and _is_under(path, name)):
                lines += _explained(path, operation)
        if not lines:
            near = difflib.get_close_matches(name, [*self.parameters, *set(self.modules)], 1, 0)
            hint = f' The nearest is "{near[0]}".' if near else ""
            raise InputError(f'the plan has no parameter or module "{name}".{hint}')
        return "\n".join(lines)

    def to_json(self) -> str:
        return dump_plan(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        return cls(**vars(load_plan(text)))


def _explained(path: str, operation: OperationPlan) -> list[str]:
    lines = []
    for shape, source, target in zip(operation.shapes, operation.arriving, operation.inputs):
        for hop in route(source, target):
            if hop.kind not in ("slice", "keep_one"):
                across = (
                    f"to {target.mesh}" if hop.axis is None else hop.source.mesh.names[hop.axis]
                )
                lines.append(f"{operation.phase} {path}: {hop.kind} {across} of {list(shape)}")
    name = operation.op.split(".")[1]
    if lines or name not in ("reshape", "permute", "expand", "slice"):
        layouts = (*operation.inputs, *operation.outputs)
        tensors = [f"{list(s)} {in_words(at, s)}" for s, at in zip(operation.shapes, layouts)]
        taken, made = tensors[: len(operation.inputs)], tensors[len(operation.inputs) :]
        lines.append(f"{operation.phase} {path}: {name}({'; '.join(taken)}) -> {'; '.join(made)}")
    return lines


def _is_under(path: str, module: str) -> bool:
    return not module or path.startswith(f"{module}.")


def _by_axis(layout: Layout, shape: Shape) -> dict[str, str]:
    return {
        name: describe(placement, shape, ranks)
        for (name, ranks), placement in zip(layout.mesh.sizes.items(), layout.placements)
    }


def in_words(layout: Layout, shape: Shape) -> str:
    return " ".join(f"{axis}={words}" for axis, words in _by_axis(layout, shape).items()) or "whole"


def _merged_name(names: list[str]) -> str:
    """`layers.0.weight` and `layers.1.weight` become `layers.[0-1].weight`."""
    columns = zip(*(re.split(r"(\d+)", name) for name in names))
    return "".join(
        parts[0] if len(set(parts)) == 1 else f"[{_ranges(tuple(map(int, parts)))}]"
        for parts in columns
    )


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = merged((number, number + 1) for number in sorted(set(numbers)))
    return ",".join(str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in runs)


def model_flops(plan: Plan) -> float:
    """Three times the forward pass's products, as in PaLM's MFU: attention counts as unmasked."""
    return 6.0 * sum(
        multiply_adds(op.op.split(".")[1], op.shapes, op.shapes[len(op.inputs)])
        for op in plan.operations
        if op.phase in ("before", "forward") and op.outputs
    )
