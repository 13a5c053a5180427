"""Giving each node a pipeline stage and a mesh, by the user's marks or by cuts along `pp`."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshwright.capture.captured import LOSS_SCALE
from meshwright.capture.marks import mesh_of_mark
from meshwright.errors import ShardingError
from meshwright.ir.call import CAST, FIRST, VIEWS, identity
from meshwright.ir.graph import Graph, Input, Output
from meshwright.ir.kernels import PIN, PIN_GRADIENT
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.ir.node import Node, Origin, Value, depending_on, needed_for, producers, run_order
from meshwright.layout.mesh import Mesh
from meshwright.planner.decisions import ParameterPlan
from meshwright.planner.parameter_meshes import can_train


def working_nodes(graph: Graph) -> list[Node]:
    """The forward nodes that belong to one stage.

    The others depend on no weight, or are views of one. They are cheap, so each stage that needs
    them computes them again, and masks, positions and rotary tables are never sent.
    """
    weights = {i.value for i in graph.inputs if i.kind == "parameter" and i.mark is None}
    learned = graph.computed_from("parameter")
    found = []
    for node in graph.nodes:
        if (node.call.op in VIEWS or node.call.op == CAST) and node.inputs[0] in weights:
            weights.update(node.outputs)
        elif node.phase == "forward" and (node.outputs[0] in learned or node.call.op == LOCAL_MAP):
            found.append(node)
    return found


def by_marks(graph: Graph, default: Mesh) -> tuple[list[Mesh], dict[Node, int]]:
    """A stage is a run of nodes on one mesh. A node is on the mesh of its marked inputs."""
    on: dict[Value, Mesh] = {i.value: i.mark.mesh for i in graph.inputs if i.mark is not None}
    names = {i.value: i.name for i in graph.inputs}
    working = set(working_nodes(graph))
    meshes: list[Mesh] = []
    stage_of: dict[Node, int] = {}
    for node in graph.nodes:
        found = {on[value]: value for value in node.inputs if value in on}
        if node.phase != "forward":
            continue
        if named := mesh_of_mark(node.call):
            if node in working:  # a weight that is moved needs an earlier stage to be sent from
                meshes += [mesh for mesh in found if mesh not in meshes and mesh != named]
            found = {named: node.outputs[0]}
        inner = min(found, key=lambda mesh: len(mesh.ranks), default=None)
        if inner is not None and all({*inner.ranks} < {*m.ranks} for m in found if m != inner):
            found = {inner: found[inner]}  # what a larger mesh holds is within reach
        if len(found) > 1:
            (a, x), (b, y) = list(found.items())[:2]
            raise ShardingError(
                f"`{node.call.name}` in {node.origin} mixes {names.get(x, x.type)} on the mesh {a} "
                f"with {names.get(y, y.type)} on the mesh {b}. Move one of them with `reshard`."
            )
        for mesh in found:
            if named or node.call.op != PIN:  # an unsharded tensor is plain, and fits any mesh
                on.update(dict.fromkeys(node.outputs, mesh))
            if node.call.op in VIEWS and node.inputs[0] in names:
                names[node.outputs[0]] = names[node.inputs[0]]
            if node in working:
                if meshes[-1:] != [mesh]:
                    meshes.append(mesh)
                stage_of[node] = len(meshes) - 1
    marked = (i.mark.mesh for i in graph.inputs if i.kind == "parameter" and i.mark is not None)
    idle = [mesh for mesh in dict.fromkeys(marked) if mesh not in meshes]
    return [*idle, *meshes] or [default], {n: s + len(idle) for n, s in stage_of.items()}


def staged(
    graph: Graph,
    meshes: Sequence[Mesh],
    forward: Mapping[Node, int],
    by_position: bool,
    stored: Mapping[str, ParameterPlan],
) -> Graph:
    """The graph in the order of its stages, with a copy of each cheap node wherever it is read.

    `forward` has the stages of the working nodes. With `by_position`, a backward node follows the
    position of its forward node. Otherwise it follows its gradient, through the marks.
    A parameter that is marked or already `stored` stays where it is, and is sent to other readers.
    """
    graph, stage_of = _with_backward_stages(graph, meshes, forward, by_position)
    bound = _bound(graph, meshes, stored)
    graph = _with_outlets(graph, meshes, stage_of, _holders(graph, stage_of, bound))
    made_in = {value: stage for node, stage in stage_of.items() for value in node.outputs}
    leaving = {output: made_in[output.value] for output in graph.outputs}
    wanted: dict[Value, set[int]] = {}
    for output, stage in leaving.items():
        wanted.setdefault(output.value, set()).add(stage)
    copies: dict[Node, list[int]] = {}
    for node in reversed(graph.nodes):
        asked = {stage for value in node.outputs for stage in wanted.get(value, ())}
        copies[node] = [stage_of[node]] if node in stage_of else sorted(asked)
        for value in node.inputs:
            wanted.setdefault(value, set()).update(copies[node])

    renamed: dict[tuple[Value, int], Value] = {}
    inputs: dict[tuple[Value, Mesh], Input] = {}
    for source in graph.inputs:
        for stage in sorted(wanted.get(source.value, ())):
            stages = bound.get(source.value, [stage])
            mesh = meshes[stage if stage in stages else stages[0]]
            fresh = replace(source, value=Value(source.value.type), mesh=mesh)
            renamed[source.value, stage] = inputs.setdefault((source.value, mesh), fresh).value
    nodes = []
    for node in graph.nodes:
        for stage in copies[node]:
            reads = tuple(renamed.get((value, stage), value) for value in node.inputs)
            writes = (
                node.outputs if node in stage_of else tuple(Value(v.type) for v in node.outputs)
            )
            if mesh_of_mark(node.call) not in (None, meshes[stage]):
                writes = reads  # the mark of a cheap value binds only the copy on its own mesh
            else:
                nodes.append(
                    replace(node, inputs=reads, outputs=writes, mesh=meshes[stage], stage=stage)
                )
            renamed.update({(old, stage): new for old, new in zip(node.outputs, writes)})
    nodes.sort(key=run_order)
    outputs = [replace(o, value=renamed.get((o.value, leaving[o]), o.value)) for o in graph.outputs]
    return replace(graph, inputs=tuple(inputs.values()), nodes=tuple(nodes), outputs=tuple(outputs))


def _bound(
    graph: Graph, meshes: Sequence[Mesh], stored: Mapping[str, ParameterPlan]
) -> dict[Value, list[int]]:
    """The stages that have a parameter, for those whose place is decided."""
    found = {}
    for source in (i for i in graph.inputs if i.kind == "parameter"):
        if source.mark is not None:
            found[source.value] = [s for s, mesh in enumerate(meshes) if mesh == source.mark.mesh]
        elif source.name in stored:
            gradient = stored[source.name].gradient
            found[source.value] = [s for s, mesh in enumerate(meshes) if can_train(gradient, mesh)]
    return {value: stages for value, stages in found.items() if stages}


def _holders(
    graph: Graph, stage_of: Mapping[Node, int], bound: Mapping[Value, list[int]]
) -> dict[Value, set[int]]:
    """The stages that hold each weight, or a view of one, in this graph."""
    found: dict[Value, set[int]] = {}
    learned = graph.computed_from("parameter")
    for node in reversed([node for node in graph.nodes if node.phase == "forward"]):
        if node in stage_of:
            stages = {stage_of[node]}
        else:
            stages = {stage for value in node.outputs for stage in found.get(value, ())}
        for value in learned.intersection(node.inputs):
            found.setdefault(value, set()).update(stages)
    for value, having in bound.items():
        read = found.get(value, set())
        found[value] = {*having} if read - {*having} or not read else read
    for node in graph.nodes:
        for value in node.outputs:
            if node in stage_of:
                found.pop(value, None)
            elif node.call.op in VIEWS and node.inputs[0] in found and not found.get(value):
                found[value] = found[node.inputs[0]]
    return found


def _with_outlets(
    graph: Graph,
    meshes: Sequence[Mesh],
    stage_of: dict[Node, int],
    holders: Mapping[Value, set[int]],
) -> Graph:
    """Have each output made by a node with a stage, which is entered in `stage_of`.

    A gradient has to end on a stage that holds its parameter. That is not always where it is made:
    an addition hands its gradient back untouched, and a view may be taken long before it is read.
    """
    producer = producers(graph.nodes)
    parameters = {i.name: i.value for i in graph.inputs if i.kind == "parameter"}
    last, outputs = len(meshes) - 1, list(graph.outputs)
    outlets: dict[Node | None, list[Node]] = {}

    def allowed(output: Output) -> list[int]:
        owner = parameters.get(output.name, output.value)
        owner = owner if output.kind == "gradient" else output.value
        return sorted(holders.get(owner, ())) or list(range(len(meshes)))

    for output in (o for o in outputs if o.kind == "gradient" and o.value in producer):
        earliest = allowed(output)[0]
        if stage_of.get(producer[output.value], last) < earliest:
            for node in needed_for([output.value], graph.nodes):
                if node.phase == "backward" and node in stage_of:
                    stage_of[node] = max(stage_of[node], earliest)
    for index, output in enumerate(graph.outputs):
        maker, is_gradient = producer.get(output.value), output.kind == "gradient"
        made_at = None if maker is None else stage_of.get(maker)
        stages = allowed(output)
        if made_at is not None and meshes[made_at] in (meshes[stage] for stage in stages):
            continue
        outlet = Node(
            identity(PIN_GRADIENT, output.value.type),
            (output.value,),
            (Value(output.value.type),),
            Origin() if maker is None else maker.origin,
            "backward" if is_gradient else "forward" if maker is None else maker.phase,
        )
        outlets.setdefault(maker, []).append(outlet)
        stage_of[outlet] = max(stage for stage in stages if made_at is None or stage <= made_at)
        outputs[index] = replace(output, value=outlet.outputs[0])
    # Right after its maker, so that a gradient's reduction can begin while earlier blocks compute.
    nodes = [each for node in graph.nodes for each in (node, *outlets.get(node, ()))]
    return replace(graph, nodes=(*nodes, *outlets.get(None, ())), outputs=tuple(outputs))


def _with_backward_stages(
    graph: Graph, meshes: Sequence[Mesh], forward: Mapping[Node, int], by_position: bool
) -> tuple[Graph, dict[Node, int]]:
    """Only nodes that carry a gradient get a stage. The others go wherever they are read."""
    stage_of = dict(forward)
    marked_meshes = {i.value: i.mark.mesh for i in graph.inputs if i.kind == "parameter" and i.mark}
    saved = {value: stage for node, stage in forward.items() for value in node.outputs}
    at_position = dict(sorted((node.origin.position, stage) for node, stage in forward.items()))
    positions = list(at_position)
    carrying = depending_on((i.value for i in graph.inputs if i.name == LOSS_SCALE), graph.nodes)
    flowing: dict[Value, int] = {}
    nodes = []
    for node in graph.nodes:
        if node.phase != "forward":
            stages = [flowing[value] for value in node.inputs if value in flowing]
            kept = [saved[value] for value in node.inputs if value in saved]
            reach = meshes[: min(stages, default=len(meshes)) + 1]
            for mesh in (marked_meshes[value] for value in node.inputs if value in marked_meshes):
                kept += [stage for stage, other in enumerate(reach) if other == mesh][-1:]
            if node.call.op == PIN_GRADIENT:
                stages += kept
                call = replace(node.call, args=(FIRST,), inputs=node.call.inputs[:1])
                node = replace(node, call=call, inputs=node.inputs[:1])
            if by_position:
                passed = bisect_right(positions, node.origin.position)
                stages.append(at_position[positions[passed - 1]] if passed else 0)
            if node.outputs[0] not in carrying:
                saved.update(dict.fromkeys(node.outputs, max(kept)) if kept else {})
            elif stages or kept:
                stage_of[node] = min(stages) if stages else max(kept)
                flowing.update(dict.fromkeys(node.outputs, stage_of[node]))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)), stage_of
