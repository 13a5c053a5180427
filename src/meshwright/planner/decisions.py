"""What the planner decides, as plain data. `Plan` adds the ways to show it and to store it."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Shape


@dataclass(frozen=True)
class ParameterPlan:
    """Where a parameter lives.

    Attributes:
        stored: Its layout in use. ZeRO may share out each rank's part further between steps.
        gradient: The layout in which its gradient is summed up during a step. What is partial
            here is reduced before the update.
        stage: The first pipeline stage that reads it.
        reason: Why, in words.
    """

    shape: Shape
    stored: Layout
    gradient: Layout
    stage: int = 0
    reason: str = ""


@dataclass(frozen=True)
class OperationPlan:
    """The layouts around one node. An input is moved from `arriving` to `inputs` first."""

    op: str
    phase: str
    shapes: tuple[Shape, ...]
    arriving: tuple[Layout, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]


@dataclass(frozen=True)
class Decisions:
    """The fields of a Plan.

    The parameters' layouts hold for every batch. The rest belongs to the graph whose fingerprint
    is `graph`: the layout of each of its inputs, and the module and layouts of each of its nodes.
    """

    mesh: Mesh
    parameters: Mapping[str, ParameterPlan]
    graph: str = ""
    inputs: tuple[Layout, ...] = ()
    modules: tuple[str, ...] = ()
    operations: tuple[OperationPlan, ...] = ()
