"""The nodes recorded so far, and the value that each tensor of the model holds now.

The tape has no mutation. A write to a tensor gives its storage a new value, and any other view of
that storage is derived again when it is next read.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from meshwright.errors import CaptureError
from meshwright.introspection.origins import Origins
from meshwright.ir import call as calls
from meshwright.ir.call import PERMUTE, RESHAPE, SLICE, VIEWS, Call, Operand, TensorType
from meshwright.ir.graph import Input, InputKind
from meshwright.ir.node import Node, Value
from meshwright.layout.placement import Layout


@dataclass
class _Storage:
    value: Value
    viewers: list["_Binding"] = field(default_factory=list)


@dataclass
class _Binding:
    """`value` is the result of `views` on `base`, which is what the storage held at the time."""

    tensor: Tensor  # held, so that its id is not used again
    storage: _Storage
    views: tuple[Call, ...]
    base: Value
    value: Value
    orphaned: bool = False


class Tape:
    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.producer: dict[Value, Node] = {}
        self._bindings: dict[int, _Binding] = {}
        self._calls: dict[Call, Call] = {}

    def add_input(
        self,
        kind: InputKind,
        name: str,
        tensor: Tensor,
        rows: bool = False,
        mark: Layout | None = None,
    ) -> Value:
        value = Value(TensorType.of(tensor))
        self.inputs.append(Input(kind, name, value, rows, mark))
        self.bind(tensor, value)
        return value

    def emit(self, call: Call, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Add a node. Views that change nothing vanish, and two of a kind in a row become one."""
        if call.op in VIEWS:
            (source,) = inputs
            before = self.producer.get(source)
            if before is not None and before.call.op == call.op == RESHAPE:
                source = before.inputs[0]
                call = calls.reshape(source.type, call.outputs[0].shape)
            elif before is not None and before.call.op == call.op == PERMUTE:
                source = before.inputs[0]
                call = calls.permute(source.type, [before.call.args[1][d] for d in call.args[1]])
            in_order = call.op != PERMUTE or list(call.args[1]) == sorted(call.args[1])
            if in_order and call.outputs[0] == source.type:
                return (source,)
            inputs = (source,)
        origin, phase = self.origins.current()
        call = self._calls.setdefault(call, call)  # equal layers share theirs, which saves memory
        node = Node(call, tuple(inputs), tuple(map(Value, call.outputs)), origin, phase)
        self.nodes.append(node)
        self.producer.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def forget_tensors(self) -> None:
        self._bindings.clear()

    def shares_memory(self, tensor: Tensor, others: Iterable[Tensor]) -> bool:
        storage = self._bindings[id(tensor)].storage
        return any(self._bindings[id(other)].storage is storage for other in others)

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._bindings

    def bind(self, tensor: Tensor, value: Value) -> None:
        """`tensor` has storage of its own, which holds `value`."""
        self._bindings[id(tensor)] = _Binding(tensor, _Storage(value), (), value, value)

    def bind_view(self, tensor: Tensor, source: Tensor, views: Sequence[Call]) -> None:
        value = self._through(views, self.read(source))
        of = self._bindings[id(source)]
        binding = _Binding(tensor, of.storage, (*of.views, *views), of.base, value)
        self._bindings[id(tensor)] = binding
        if tensor is not source:
            of.storage.viewers.append(binding)
        elif views and not of.views:
            # Autograd would derive the earlier views again, from the base in its new shape.
            for viewer in of.storage.viewers:
                viewer.orphaned = viewer.tensor.requires_grad

    def read(self, tensor: Tensor) -> Value:
        binding = self._bindings[id(tensor)]
        if binding.orphaned:
            raise CaptureError(
                "it uses a view of a tensor whose shape it has since changed in place (`t_`, "
                "`squeeze_` or the like). Use the form without the underscore"
            )
        if binding.base is not binding.storage.value:
            binding.base = binding.storage.value
            binding.value = self._through(binding.views, binding.base)
        return binding.value

    def write(self, tensor: Tensor, value: Value) -> None:
        binding = self._bindings[id(tensor)]
        base = self._written(binding.storage.value, binding.views, value)
        binding.storage.value = binding.base = base
        binding.value = value

    def _through(self, views: Sequence[Call], value: Value) -> Value:
        for view in views:
            (value,) = self.emit(view, [value])
        return value

    def _written(self, base: Value, views: Sequence[Call], value: Value) -> Value:
        """`base`, with `value` in the place that the views pick out."""
        if not views:
            return value
        view = views[0]
        part = self._written(self._through([view], base), views[1:], value)
        if view.op == PERMUTE:
            order = view.args[1]
            back = calls.permute(part.type, sorted(range(len(order)), key=order.__getitem__))
            return self._through([back], part)
        if view.op in VIEWS and part.type.numel == base.type.numel:
            return self._through([calls.reshape(part.type, base.shape)], part)
        if view.name == "diagonal":
            args = (Operand(0), Operand(1), *view.args[1:])
            return self._scattered("aten.diagonal_scatter.default", args, base, part)
        if view.op != SLICE:
            raise CaptureError(
                f"it writes in place through a view made by `{view.name}`. "
                "Compute a new tensor instead"
            )
        _, dim, start, stop, step = view.args
        if step != 1:
            args = (Operand(0), Operand(1), dim, start, stop, step)
            return self._scattered("aten.slice_scatter.default", args, base, part)
        left = self._through([calls.slice_of(base.type, dim, 0, start)], base)
        right = self._through([calls.slice_of(base.type, dim, stop, base.shape[dim])], base)
        return self.concatenate([left, part, right], dim, base.type)

    def _scattered(self, op: str, args: tuple[object, ...], base: Value, part: Value) -> Value:
        return self.emit(Call(op, args, {}, (base.type, part.type), (base.type,)), [base, part])[0]

    def concatenate(self, parts: Sequence[Value], dim: int, result: TensorType) -> Value:
        parts = [part for part in parts if part.type.numel]
        if not parts:
            return self.emit(calls.full(result, 0), [])[0]
        if len(parts) == 1:
            return parts[0]
        args = (tuple(map(Operand, range(len(parts)))), dim)
        types = tuple(part.type for part in parts)
        return self.emit(Call("aten.cat.default", args, {}, types, (result,)), parts)[0]
