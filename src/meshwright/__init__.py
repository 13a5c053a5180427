"""Write a model for one device, train it on many, and prove that it is the same run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshwright.errors import InputError, MeshwrightError, MeshwrightWarning
from meshwright.strategy import Strategy

if TYPE_CHECKING:
    from meshwright.api.dist_model import DistModel
    from meshwright.api.distribute import distribute
    from meshwright.graph.loss import Mean
    from meshwright.layout.process_mesh import ProcessMesh, init_mesh
    from meshwright.planner.plan import Plan

__all__ = [
    "DistModel",
    "InputError",
    "Mean",
    "MeshwrightError",
    "MeshwrightWarning",
    "Plan",
    "ProcessMesh",
    "Strategy",
    "distribute",
    "init_mesh",
]

# Loaded on first use: the command starts its workers without paying for an import of torch.
_HOMES = {
    "DistModel": "api.dist_model",
    "distribute": "api.distribute",
    "Mean": "graph.loss",
    "ProcessMesh": "layout.process_mesh",
    "init_mesh": "layout.process_mesh",
    "Plan": "planner.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"meshwright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
