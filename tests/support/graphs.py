"""Capturing a model, evaluating its graph node by node, and comparing that with plain PyTorch."""

import torch
from torch import nn

from meshwright.capture.capture import capture
from meshwright.capture.captured import TensorSpec
from meshwright.capture.interpreter import Subject
from meshwright.introspection.tensor_swap import tensor_slots
from meshwright.ir.call import TensorType

CPU = torch.device("cpu")


class Applied(nn.Module):
    """`function` of some parameters."""

    def __init__(self, function, *tensors):
        super().__init__()
        self.function = function
        self.tensors = nn.ParameterList(nn.Parameter(t, t.is_floating_point()) for t in tensors)

    def forward(self):
        return self.function(*self.tensors)


def results_of(model):
    """The outputs, and a loss in which each of their elements has a slope of its own."""
    outputs = model()
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    loss = sum(
        (t * torch.arange(1, t.numel() + 1).view(t.shape).sin()).sum()
        for t in outputs
        if t.is_floating_point()
    )
    return {"loss": loss, **{str(index): t for index, t in enumerate(outputs)}}


def tensors_of(model):
    return {name: slots[0].tensor for name, slots in tensor_slots(model).items()}


def subject_of(model):
    state = {
        name: TensorSpec("parameter", TensorType.of(t), t.requires_grad)
        if isinstance(t, nn.Parameter)
        else TensorSpec("buffer", TensorType.of(t))
        for name, t in tensors_of(model).items()
    }
    return Subject(state, {}, backward=True)


def graph_of(model):
    return capture(model, subject_of(model), lambda _: results_of(model))


@torch.no_grad()
def evaluated(graph, model, seed=1):
    """The outputs of the graph, by kind and name."""
    given = {**tensors_of(model), **graph.constants}
    values = {}
    keys = [source.name for source in graph.inputs if source.kind == "random"]
    for source in graph.inputs:
        if source.kind in ("random", "scalar") and source.name not in given:
            fill = seed + keys.index(source.name) if source.kind == "random" else 1
            values[source.value] = torch.tensor(fill, dtype=source.value.type.dtype)
        else:
            values[source.value] = given[source.name].clone()
    for node in graph.nodes:
        results = node.call.evaluate([values[value] for value in node.inputs], CPU)
        assert tuple(map(TensorType.of, results)) == node.call.outputs, node.call
        values.update(zip(node.outputs, results))
    found = {"result": {}, "gradient": {}, "update": {}, "check": {}}
    for output in graph.outputs:
        named, value = found[output.kind], values[output.value]
        named[output.name] = named[output.name] + value if output.name in named else value
    return found


def check_capture(model):
    """The graph gives the outputs, gradients and buffers that the model itself then gives."""
    graph = graph_of(model)
    found = evaluated(graph, model)
    assert not any(found["check"].values())
    buffers = {name: found["update"].get(name, b.clone()) for name, b in model.named_buffers()}
    results = results_of(model)
    results["loss"].backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(found["result"], results)
    torch.testing.assert_close(found["gradient"], gradients)
    torch.testing.assert_close(buffers, dict(model.named_buffers()))
    return graph
