"""For a report, this module says where a compared tensor is, in the model and on the mesh."""

from meshwright.planner.plan import Plan, in_words
from meshwright.verification import activations


def named(kind: str, name: str) -> tuple[str, str, str]:
    """The kind, the tensor and the module, as a report has them."""
    if kind != "result":
        return kind, name, name.rpartition(".")[0]
    if name == "loss":
        return "loss", "", ""
    if not activations.is_activation(name):
        return "metric", name, ""
    side, module, which = activations.read_name(name)
    return side, (module or "the model") + (f" ({which})" if which else ""), module


def layout(plan: Plan | None, kind: str, name: str, module: str) -> str:
    """The tensor's placements in words, or an empty string where there is no plan."""
    if plan is None:
        return ""
    if kind in ("input", "output"):
        inside = [
            operation
            for path, operation in zip(plan.modules, plan.operations)
            if operation.phase == "forward" and (path == module or path.startswith(f"{module}."))
        ]
        if kind == "input" and inside and inside[0].arriving:
            return in_words(inside[0].arriving[0], inside[0].shapes[0])
        if kind == "output" and inside and inside[-1].outputs:
            return in_words(inside[-1].outputs[0], inside[-1].shapes[len(inside[-1].inputs)])
        return ""
    if kind == "metric" or name not in plan.parameters:
        return "whole on every rank"
    parameter = plan.parameters[name]
    stored, summed = (
        in_words(at, parameter.shape) for at in (parameter.stored, parameter.gradient)
    )
    where = f"{list(parameter.shape)} {stored}"
    if parameter.stored.mesh.ranks != plan.mesh.ranks:
        where += f" on the ranks {list(parameter.stored.mesh.ranks)}"
    return where + (f", summed from {summed}" if kind == "gradient" and summed != stored else "")
