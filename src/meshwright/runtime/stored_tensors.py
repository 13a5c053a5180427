"""Parameters, gradients and optimizer state that are stored in shards, and act as on one device.

A stored tensor has the global shape and no numbers of its own. A view of one is a stored tensor
too, and every other result is a plain tensor, whole on every rank. An operation gathers its
operands one at a time, and writes back those that it changes. Norms, and elementwise updates in
place, are computed on the shards.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.marks import capturing
from meshwright.comm.transport import digest
from meshwright.errors import CaptureError, InputError, UnsupportedError
from meshwright.ir.schemas import foreach_row, is_elementwise_op, written_by
from meshwright.runtime.whole_tensors import TensorMemory

MEMORY, GRADIENT, _IS_HELD = "_meshwright_memory", "_meshwright_gradient", "_meshwright_is_held"
"""Attributes: a `TensorMemory`, a parameter's gradient, and that the run holds this tensor."""
OURS = (MEMORY, GRADIENT, _IS_HELD)

_FIELDS = (
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "names", "output_nr"),
    *("requires_grad", "grad_fn", "grad_dtype", "retains_grad", "_base", "_version", "_cdata"),
    *("_backward_hooks", "_post_accumulate_grad_hooks"),
    *(name for name in dir(Tensor) if name.startswith("is_") and name != "is_nonzero"),
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "__len__"),
    *("storage_offset", "untyped_storage", "get_device", "requires_grad_", "_is_view"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__dir__", "detach_"),
)
_UNSEEN: set[Any] = {torch.numel, torch.is_complex, torch.is_floating_point, torch.result_type}
"""The functions that need no numbers."""
for _field in filter(None, (getattr(Tensor, name, None) for name in _FIELDS)):
    _UNSEEN.update([_field] if callable(_field) else [_field.__get__, _field.__set__])

_CASTS = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.float, Tensor.double, Tensor.contiguous}
_NORMS = {Tensor.norm: "p", torch.norm: "p", torch.linalg.vector_norm: "ord"}
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad


class StoredTensor(Tensor):
    """All that it does goes through `__torch_function__`, so a mode sees each use first."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_torch_function():
            if func in _UNSEEN:
                return func(*args, **(kwargs or {}))
            if func in _SPECIAL and args and isinstance(args[0], StoredTensor):
                return _SPECIAL[func](*args, **(kwargs or {}))
            return _operate(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few callers that pass `__torch_function__` by, such as `torch.tensor`."""
        _torch.allow_lazy_conjugation()
        with _torch.without_torch_function():
            return _on_wholes(func, args, kwargs or {}, list(written_by(func, args, kwargs or {})))

    @classmethod
    def _class_of_aliases(cls) -> type["StoredTensor"]:
        return StoredTensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = _plain_twin(self)
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_twin(self).__reduce_ex__(protocol)


class StoredParameter(StoredTensor, nn.Parameter):
    pass


def _plain_twin(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
    vars(twin).update({k: v for k, v in vars(tensor).items() if not k.startswith("_meshwright")})
    vars(twin).pop("_is_param", None)
    return twin


def _refuse_as_data(tensor: Tensor, data: Tensor) -> None:
    if isinstance(data, StoredTensor):
        raise UnsupportedError(
            "another tensor cannot share its memory with a run's parameter, which is sharded. "
            "Assign `parameter.detach().clone()`, or use `copy_`."
        )


def memory_of(tensor: Tensor) -> TensorMemory:
    return vars(tensor)[MEMORY]


def stored(memory: TensorMemory, kind: type[StoredTensor] = StoredTensor) -> StoredTensor:
    """All of a memory, as the tensor that the run holds."""
    share = memory.share
    _torch.before_taking_as_data(_refuse_as_data)
    with torch.inference_mode(False):
        tensor = _torch.make_wrapper(kind, memory.shape, None, share.dtype, share.device)
    vars(tensor).update({MEMORY: memory, _IS_HELD: True})
    return tensor


def shows_all(tensor: Any, name: str | None = None) -> bool:
    """Whether it is a stored tensor in its memory's own shape, and is laid out like `name`."""
    if not isinstance(tensor, StoredTensor):
        return False
    memory = memory_of(tensor)
    with _torch.without_torch_function():
        is_all = (tensor.shape, tensor.dtype) == (memory.shape, memory.share.dtype)
        return is_all and tensor.is_contiguous() and name in (None, memory.name)


def view_of(source: StoredTensor, like: Tensor, offset: int, requires_grad: bool) -> Tensor:
    is_alias = (like.shape, like.stride(), like.dtype) == (
        source.shape,
        source.stride(),
        source.dtype,
    )
    kind = source._class_of_aliases() if is_alias else StoredTensor
    with torch.inference_mode(False):
        view = _torch.make_wrapper(kind, like.shape, like, like.dtype, source.device, offset)
    vars(view)[MEMORY] = memory_of(source)
    return view.requires_grad_(requires_grad)


def _detach(tensor: StoredTensor) -> Tensor:
    return view_of(tensor, tensor, int(tensor.storage_offset()), False)


def assign(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`. The views that were taken before keep the old numbers."""
    old = memory_of(tensor)
    if not isinstance(value, Tensor):
        raise TypeError(f"the data of {old.label} must be a tensor, not {type(value).__name__}")
    if shows_all(value) and shows_all(tensor) and memory_of(value) is old:
        return
    given, own = ((list(t.shape), t.dtype, t.device) for t in (value, tensor))
    if given != own or not shows_all(tensor):
        raise InputError(
            f"the data of {old.label} cannot be replaced by {given}, since the run stores it as "
            f"{own}. Convert the model before `distribute`, or assign a tensor of that kind."
        )
    source = memory_of(value) if shows_all(value, old.name) else None
    source = source if source is not None and source.access is old.access else None
    with _unseen():
        numbers = _whole_copy(value) if source is None else source.share
        old.note_write()
        if _IS_HELD in vars(tensor):
            new = old.hand_over(source if source is not None and source.is_set_aside else None)
        else:
            new = TensorMemory(old.access, old.name, old.label, old.share.clone())
        vars(tensor)[MEMORY] = new
        if source is None:
            new.write(numbers)
        else:
            new.share.copy_(numbers)
    old.access.note_copy(old.label, None if isinstance(value, StoredTensor) else value)


def _whole_copy(tensor: Tensor) -> Tensor:
    with _torch.with_torch_function():
        return _undistributed(tensor).detach().clone(memory_format=torch.contiguous_format)


def _undistributed(item: Any) -> Any:
    is_distributed = not isinstance(item, StoredTensor) and hasattr(item, "full_tensor")
    return item.full_tensor() if is_distributed else item


def _gradient(tensor: Tensor) -> Tensor | None:
    return vars(tensor)[GRADIENT].get() if GRADIENT in vars(tensor) else None


def _set_gradient(tensor: Tensor, gradient: Tensor | None = None) -> None:
    if GRADIENT in vars(tensor):
        vars(tensor)[GRADIENT].set(gradient)
    elif gradient is not None:
        _refuse_backward()


def _repr(tensor: Tensor, **options: Any) -> str:
    """It does not communicate, so one rank alone may print."""
    memory = memory_of(tensor)
    if memory.is_local and not capturing():
        return _on_wholes(Tensor.__repr__, [tensor], options)
    return f"tensor(<sharded: {memory.label}>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"


def _numpy(tensor: Tensor, **options: Any) -> Any:
    array = _on_wholes(Tensor.numpy, [tensor], options)
    array.flags.writeable = False  # the run would not hear of a write
    return array


def _array(tensor: Tensor, dtype: Any = None) -> Any:
    return _numpy(tensor) if dtype is None else _numpy(tensor).astype(dtype, copy=False)


def _refuse_backward(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "a gradient cannot reach a run's parameter outside its step. Add that term to loss_fn, or "
        "compute it inside `with run.gathered() as model:`."
    )


def _refuse_address(tensor: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"{memory_of(tensor).label} is sharded, and has no one address. Compare parameters with "
        "`is`, or use a `clone()`, or the model inside `with run.gathered() as model:`."
    )


_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([Tensor.detach, torch.detach, _DATA.__get__], _detach),
    _DATA.__set__: assign,
    _GRAD.__get__: _gradient,
    **dict.fromkeys([_GRAD.__set__, _GRAD.__delete__], _set_gradient),
    Tensor.__repr__: _repr,
    Tensor.data_ptr: _refuse_address,
    Tensor.numpy: _numpy,
    Tensor.__array__: _array,
    _torch.can_take_as_data: lambda *_: True,
}


@contextmanager
def _unseen() -> Iterator[None]:
    """For the exchanges and copies, which are no part of the user's computation."""
    if capturing():
        raise CaptureError(
            "it reads a view, a gradient or the optimizer's state of a run's parameter. Read the "
            "parameter from its module, or keep a `clone()`"
        )
    with torch.inference_mode(False), torch.no_grad(), _torch.without_autocast():
        yield


def _operate(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        _refuse_backward()
    if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        raise UnsupportedError(
            f"torch.distributed's `{name}` is given a tensor of the run, which is already the same "
            "whole tensor on every rank. Leave the call out, or give it a `clone()`."
        )
    if name.startswith("_foreach_") and args and len(args[0]) > 1:
        return _for_each(func, args, kwargs)
    first = args[0][0] if name.startswith("_foreach_") and args else next(iter(args), None)
    if isinstance(first, StoredTensor):
        for shortcut in (_without_numbers, _norm, _on_shares):
            if (result := shortcut(func, first, args, kwargs)) is not NotImplemented:
                return result
    writes = name.endswith("_") and not name.endswith("__")
    return _on_wholes(func, args, kwargs, [first] * writes)


def _for_each(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One position of the lists at a time, so that few whole tensors are in memory at once."""
    count, results = len(args[0]), list[Tensor]()
    for item in (*args, *kwargs.values()):
        if isinstance(item, list | tuple) and len(item) != count:
            raise RuntimeError(f"the lists must have one length, not {count} and {len(item)}")
    for index in range(count):
        options = {key: foreach_row(item, index, count) for key, item in kwargs.items()}
        results += _operate(func, [foreach_row(x, index, count) for x in args], options) or ()
    return args[0] if func.__name__.endswith("_") else tuple(results)


def _without_numbers(func: Any, first: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """A new tensor like it, or a cast that changes nothing."""
    name = getattr(func, "__name__", "")
    if func in _CASTS and first.is_contiguous() and "memory_format" not in kwargs:
        blank = torch.empty(0, dtype=first.dtype, device=first.device)
        return first if func(blank, *args[1:], **kwargs) is blank else NotImplemented
    if name.endswith("_like") or (name.startswith("new_") and name != "new_tensor"):
        blank = torch.empty_strided(
            first.shape, first.stride(), dtype=first.dtype, device=first.device
        )
        return func(blank, *args[1:], **kwargs)
    return NotImplemented


def _norm(func: Any, first: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    is_list = func is torch._foreach_norm
    if not (is_list or func in _NORMS) or not shows_all(first) or memory_of(first).is_local:
        return NotImplemented
    options = dict(kwargs)
    order, dtype = options.pop(_NORMS.get(func, "ord"), (*args, 2)[1]), options.pop("dtype", None)
    order = 2 if order == "fro" else order
    is_plain = len(args) < 3 and all(item is None or item is False for item in options.values())
    if not (is_plain and isinstance(order, int | float) and 0 < order < math.inf):
        return NotImplemented
    with _unseen():
        norm = memory_of(first).norm(order, dtype)
    norm = _leaf(norm, first.requires_grad).clone()
    return (norm,) if is_list else norm


def _on_shares(func: Any, first: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """An elementwise update in place, from numbers and from tensors that are laid out alike."""
    name = getattr(func, "__name__", "")
    if name.endswith("__") or not (name.endswith("_") and is_elementwise_op(name)):
        return NotImplemented
    memory, leaves = memory_of(first), _torch.tree_leaves((args, kwargs))
    for tensor in filter(torch.is_tensor, leaves):
        is_alike = shows_all(tensor, memory.name) and memory_of(tensor).access is memory.access
        is_number = type(tensor) is Tensor and not tensor.ndim
        if not (is_alike or is_number) or (tensor.requires_grad and torch.is_grad_enabled()):
            return NotImplemented
    given, options = _torch.tree_map_only(
        StoredTensor, lambda t: memory_of(t).share, (args, kwargs)
    )
    with _unseen():
        memory.note_write()
        numbers = [float(leaf) for leaf in leaves if isinstance(leaf, int | float)]
        memory.access.operands += digest((memory.label, numbers))
        func(*given, **options)
    return args[0]


def _leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    if requires_grad:
        tensor.requires_grad_().register_hook(_refuse_backward)
    return tensor


def _on_wholes(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any] = ()
) -> Any:
    """Any function. Besides those in `written`, it writes to the operands whose counts change."""
    wholes: dict[TensorMemory, Tensor] = {}
    operands: dict[int, tuple[StoredTensor, Tensor]] = {}

    def plain(tensor: Any) -> Any:
        if not isinstance(tensor, StoredTensor):
            return _undistributed(tensor)
        if id(tensor) not in operands:
            with _unseen():
                if (memory := memory_of(tensor)) not in wholes:
                    wholes[memory] = memory.read()
                flat = wholes[memory].view(-1)
                flat = flat if flat.dtype == tensor.dtype else flat.view(tensor.dtype)
                offset = flat.storage_offset() + tensor.storage_offset()
                view = flat.as_strided(tensor.shape, tensor.stride(), offset).detach()
                operands[id(tensor)] = tensor, _leaf(view, tensor.requires_grad)
        return operands[id(tensor)][1]

    given, options = _torch.tree_map_only(Tensor, plain, (tuple(args), kwargs))
    results = func(*given, **options)
    for tensor, view in operands.values():
        memory = memory_of(tensor)
        is_moved = view.untyped_storage() is not wholes[memory].untyped_storage()
        if is_moved or (view.shape, view.stride()) != (tensor.shape, tensor.stride()):
            raise UnsupportedError(
                f"the shape or the memory of {memory.label} cannot be changed in place, since it "
                "is sharded. Do so before `distribute`."
            )
    changed = {memory_of(tensor) for tensor in written if isinstance(tensor, StoredTensor)}
    for memory, whole in wholes.items():
        if memory in changed or _torch.write_count(whole):
            with _unseen():
                memory.write(whole)

    def shown(result: Tensor) -> Tensor:
        for tensor, view in operands.values():
            if result is view:
                return tensor
        for tensor, view in operands.values() if result.layout == torch.strided else ():
            whole = wholes[memory_of(tensor)]
            if result.untyped_storage() is view.untyped_storage():
                start = whole.storage_offset() * whole.itemsize // result.itemsize
                offset = int(result.storage_offset() - start)
                return view_of(tensor, result, offset, result.requires_grad)
        return result

    if isinstance(results, list | tuple) and results and isinstance(results[0], Tensor):
        return _torch.tree_map_only(Tensor, shown, results)
    return shown(results) if isinstance(results, Tensor) else results
