"""Every private part of torch that meshwright uses, each with its reason."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import torch
import torch.utils.checkpoint

# The decompositions that torch itself maintains.
from torch._decomp import get_decompositions

# Tensors with shapes and no numbers, and the errors for operations that need the numbers.
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)

# Seeing every operation below autograd, and stepping out of that.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_dispatch_modes

# Nested arguments, with the containers that transformers registers.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "get_decompositions",
    "outside_dispatch_modes",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

_LIBRARIES: list[torch.library.Library] = []
"""A library's kernels last as long as it does."""


def autograd_node_number() -> int:
    """The number of the node whose backward is running, or -1. It ties that to its forward."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def next_autograd_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def replaying_views() -> Any:
    """Autograd repeats view operations, where it would call `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


is_all_true = torch._is_all_true
"""How torch's own Python code, its distributions above all, validates a tensor."""


preferred_attention_kernel = torch._fused_sdp_choice
"""The kernel that torch's own attention would take. Public functions say only which can serve."""


def gradient_hooks(leaf: torch.Tensor) -> tuple[Any, Any]:
    """The hooks that run before and after a gradient is accumulated. Torch only lets us add one."""
    before, after = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    return {} if before is None else before, {} if after is None else after


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Inside, an attribute of torch's has another value, where torch has no switch of its own."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def replacing_truncated_normal(function: Callable[..., torch.Tensor]) -> Any:
    """`nn.init.trunc_normal_` has no `__torch_function__` hook, and is often imported by name."""
    return patched(torch.nn.init, "_no_grad_trunc_normal_", function)


def quiet_fake_tensors() -> Any:
    """A failing shape rule logs its traceback, and then raises the error that we report."""
    return patched(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place. Only autograd's private counter tells."""
    return tensor._version


def set_write_count(tensor: torch.Tensor, count: int) -> None:
    """For a tensor whose earlier numbers have been put back, so that autograd accepts it again."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether a subclass carries out the tensor's operations, as a fake or distributed one does."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def global_module_hooks() -> list[Callable[..., Any]]:
    """The hooks that run around every module. Torch only lets us add one."""
    from torch.nn.modules import module

    forward = module._global_forward_pre_hooks, module._global_forward_hooks
    backward = module._global_backward_pre_hooks, module._global_backward_hooks
    return [hook for hooks in (*forward, *backward) for hook in hooks.values()]


def checkpoint_metadata(tensors: dict[str, Any]) -> Any:
    """The `.metadata` of torch.distributed.checkpoint, whose record of a file's bytes is private.

    Each tensor is (shape, dtype, chunks), and each chunk (corner, shape, file, offset, length).
    """
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    described: dict[str, Any] = {}
    places = {}
    for name, (shape, dtype, chunks) in tensors.items():
        boxes = [dcp.ChunkStorageMetadata(torch.Size(c[0]), torch.Size(c[1])) for c in chunks]
        described[name] = dcp.TensorStorageMetadata(
            dcp.TensorProperties(dtype), torch.Size(shape), boxes
        )
        places.update({dcp.MetadataIndex(name, c[0]): _StorageInfo(*c[2:]) for c in chunks})
    return dcp.Metadata(described, storage_data=places)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail as torch's own CUDA kernels do on a bad index, with no wait for the device.

    CUDA refuses a message of 255 bytes, whatever the condition. Its end has the cause.
    """
    torch._assert_async(condition, message.encode()[-250:].decode(errors="ignore"))


def scaled_mm(
    a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor
) -> torch.Tensor:
    """With scales for the rows of `a` and the columns of `b`. Inductor lowers this form in every
    release that we support, and the public `scaled_mm` is newer."""
    return torch._scaled_mm(a, b, rows, columns, out_dtype=torch.bfloat16)


def nccl_flight_record() -> bytes:
    """This rank's last collectives, as `torchfrtrace` reads them."""
    return torch._C._distributed_c10d._dump_nccl_trace()  # type: ignore[attr-defined]


def has_unfinished_nccl_work() -> bool:
    """Whether a collective of this rank is queued or under way. Only the flight recorder tells.

    The records of a batch's sends and receives never end. The batch has one of its own that does.
    """
    dump = torch._C._distributed_c10d._dump_nccl_trace_json  # type: ignore[attr-defined]
    active = json.loads(dump(includeCollectives=True, onlyActive=True)).get("entries", ())
    return any(not each["profiling_name"].startswith(("nccl:send", "nccl:recv")) for each in active)


def _onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by oneDNN on plain fp32 tensors, for which torch itself always takes BLAS.

    It is an operation of our own because Inductor compiles torch's only for a constant weight.
    """
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()  # or oneDNN takes a kernel that is 1,000 times slower
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


torch.library.define("meshwright::onednn_linear", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("meshwright::onednn_linear", "cpu", _onednn_linear)
torch.library.register_fake(
    "meshwright::onednn_linear", lambda x, weight: x.new_empty(x.shape[0], weight.shape[0])
)
onednn_linear = torch.ops.meshwright.onednn_linear.default


def scoped_library(namespace: str, kind: str) -> Any:
    """A `torch.library.Library` whose kernels go at the end of a `with`, and not at some `del`."""
    return torch.library._scoped_library(namespace, kind)


@cache
def own_the_fake_device_guard() -> None:
    """Call this before a thread that ends sooner than this one may enter a fake mode.

    Where a CUDA build of torch 2.11 finds no GPU, the first fake mode installs a device guard that
    ends with its thread, and the next one crashes.
    """
    with on_plain_tensors(), FakeTensorMode():
        pass


def has_cpp_compiler() -> bool:
    """Whether Inductor finds one that runs. Torch has no public way to ask."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def inductor_compile(
    module: torch.fx.GraphModule, inputs: Sequence[torch.Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """Inductor on a graph that we already have. `torch.compile` would trace and guard it again."""
    from torch._inductor import standalone_compile

    with without_tiled_outer_fusion():
        return standalone_compile(
            module,
            list(inputs),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": options},
        )


def compile_for_symbols(
    function: Callable[..., Any],
    hints: Sequence[float],
    make_inputs: Callable[[Sequence[Any]], Sequence[torch.Tensor]],
    options: dict[str, Any],
) -> tuple[Any, str]:
    """Inductor's code for `function(*symbols, *inputs)`, and its conditions, for `holds`.

    The symbol for a float is a 0-dim float64 tensor on the CPU. `torch.compile` would choose the
    symbols itself, and check the conditions in every call.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import LocalSource
    from torch._guards import TracingContext, tracing
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    def symbol(number: int, hint: float) -> Any:
        if isinstance(hint, float):
            return torch.empty((), dtype=torch.float64, device="cpu")
        source = LocalSource(f"size{number}")
        name = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return shapes.create_symintnode(name, hint=hint, source=source)

    shapes = ShapeEnv()
    with (mode := FakeTensorMode(shape_env=shapes)), enable_python_dispatcher():
        symbols = [symbol(*each) for each in enumerate(hints)]
        args = [*symbols, *make_inputs(symbols)]
        module = make_fx(function)(*args)
    # With a tag of its own, the code never comes from a cache, which might not tell its conditions.
    with (
        torch.compiler.config.patch(cache_key_tag=uuid4().hex),  # type: ignore[attr-defined]
        without_tiled_outer_fusion(),
        tracing(TracingContext(mode)),
    ):
        code = standalone_compile(
            module,
            args,
            dynamic_shapes="from_tracing_context",
            options={"config_patches": options},
            aot=True,
        )
    sizes = [each for each in symbols if not torch.is_tensor(each)]
    return code, shapes.produce_guards_expression(sizes) or ""


@cache
def _shape_environment() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv()


def holds(conditions: str, sizes: Sequence[int]) -> bool:
    return not conditions or bool(
        _shape_environment().evaluate_guards_expression(conditions, sizes)
    )


def load_compiled(path: Path) -> Callable[..., Any]:
    from torch._inductor import CompiledArtifact

    return CompiledArtifact.load(path=str(path))


@contextmanager
def without_tiled_outer_fusion() -> Iterator[None]:
    """No setting turns this off, and its code is wrong.

    On a CPU, Inductor joins loops over rows and passes one row between them in a buffer. It does
    so also where the loops take several rows at a time, as they do for a transposed tensor.
    """
    from torch._inductor.codegen.cpp import OuterLoopFusedSchedulerNode as Fused

    check = Fused.check_outer_fusion_loop_level_attr

    def stricter(self: Any, kernels: Any, depth: int) -> bool:
        loops = (loop for kernel in kernels for loop in kernel.loop_nest.loops[:depth])
        return check(self, kernels, depth) and all(loop.steps == 1 for loop in loops)

    tag = f"{torch.compiler.config.cache_key_tag} meshwright 1"
    with (
        patched(Fused, check.__name__, stricter),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield


def dynamo_settings(**settings: Any) -> Any:
    """Dynamo's options, inside the context alone. `torch.compiler.config` has only some of them."""
    from torch._dynamo import config

    return config.patch(**settings)


def without_autograd_cache() -> Any:
    """Inside, `torch.compile` keeps on disk only Inductor's graphs. No public switch does that."""
    from torch._functorch import config

    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def pipeline_order(
    schedule: str, ranks: int, stages_per_rank: int, micro_batches: int
) -> list[list[tuple[str, int, int]]]:
    """For each pipeline rank, torch's order of (action, stage, micro-batch).

    The schedules are public, but their lists are not. They read only these fields of a stage.
    """
    from torch.distributed import pipelining

    stages = [
        SimpleNamespace(
            stage_index=index * ranks,
            num_stages=ranks * stages_per_rank,
            group_size=ranks,
            group_rank=0,
            submod=None,
        )
        for index in range(stages_per_rank)
    ]
    order = getattr(pipelining, schedule)(stages, micro_batches).pipeline_order
    return [
        [
            (action.computation_type.value, action.stage_index, action.microbatch_index)
            for action in order[rank]
            if action is not None
        ]
        for rank in range(ranks)
    ]


# Dynamic mode's tensor subclass. Torch documents how to write one, but has no public calls for it.


def dtensor_base() -> type:
    """Before 2.12, torch ignores the `__torch_dispatch__` of a subclass of DTensor."""
    from torch.distributed.tensor import DTensor

    return DTensor if torch.__version__ >= "2.12" else torch.Tensor


def make_wrapper(
    cls: type, shape: Any, like: Any, dtype: torch.dtype, device: torch.device, offset: Any = None
) -> Any:
    """A tensor with no memory. It has the strides of `like`, if that is not None."""
    strides = None if like is None else like.stride()
    make = torch.Tensor._make_wrapper_subclass
    return make(cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device)


def exchange_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each object becomes the other tensor, and keeps its attributes and its gradient hooks.

    `torch.utils.swap_tensors` refuses a tensor that has a view or a weak reference.
    """
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    if first._backward_hooks and first.requires_grad:
        first._backward_hooks = first._backward_hooks  # which tells autograd of them again


def tensors_using(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # Python's object counts too


has_storage = torch._C._has_storage
"""False for sparse tensors, and for those inside `vmap`, which look like any other."""

can_take_as_data = torch._has_compatible_shallow_copy_type
"""What `Module.to` asks before it assigns to a parameter's `data`."""


_DATA_CHECKS: list[Callable[[torch.Tensor, torch.Tensor], None]] = []


@cache
def before_taking_as_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """From now on, `tensor.data = wrapper` calls `check(tensor, wrapper)` first.

    Torch tells only `tensor` of it, which would be left with no memory, and crash when it is read.
    But it asks the dispatcher whether the two fit, and only subclasses and modes have this key.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            for each in _DATA_CHECKS:
                each(tensor, data)
            return composite_kernel(op, (tensor, data), {})

    if not _DATA_CHECKS:
        _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
        library.impl(op, kernel, "PythonTLSSnapshot")
    _DATA_CHECKS.append(check)


def step_hooks(optimizer: Any) -> tuple[Any, Any]:
    """The tables of an optimizer's hooks before and after its step. Torch only lets us add one."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def runs_step_hooks(optimizer: Any) -> bool:
    """One that wraps another optimizer may not have called `Optimizer.__init__`."""
    return getattr(type(optimizer).step, "hooked", False)


def global_step_hooks() -> tuple[Any, Any]:
    """As `step_hooks`, for those of every optimizer."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return _global_optimizer_pre_hooks, _global_optimizer_post_hooks


strided_wrapper = torch.Tensor._make_wrapper_subclass
"""Of a class, a shape and strides: a tensor with no memory."""


def turn_into(wrapper: torch.Tensor, plain: torch.Tensor) -> None:
    """`swap_tensors` would refuse an object to which somebody has a weak reference."""
    wrapper.__class__ = torch.Tensor
    torch._C._swap_tensor_impl(wrapper, plain.detach())


def restride(wrapper: torch.Tensor, shape: Any, strides: Any) -> None:
    """Change a wrapper's shape and strides in place, without its `__torch_dispatch__`."""
    with torch._C._DisableTorchDispatch():
        wrapper.as_strided_(shape, strides)


def give_memory(wrapper: torch.Tensor, whole: torch.Tensor) -> None:
    """Put a wrapper's numbers into real memory behind it, in the order of its strides."""
    shape, strides = wrapper.shape, wrapper.stride()
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        memory = torch.empty_strided(shape, strides, dtype=whole.dtype, device=whole.device)
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        memory[distinct].copy_(whole[distinct])
        wrapper.set_(memory.untyped_storage(), 0, shape, strides)


without_torch_function = torch._C.DisableTorchFunctionSubclass
"""Inside, subclasses' `__torch_function__` is not called."""
is_mask_left_aligned = torch._nested_tensor_from_mask_left_aligned
set_grad_enabled = torch._C._set_grad_enabled
with_torch_function = torch._C._EnableTorchFunction
"""It undoes `without_function_modes` and `without_torch_function`."""
function_modes = torch.overrides._get_current_function_mode_stack


def profiler_operations() -> list[Any]:
    """What `record_function` calls."""
    ops = torch.ops.profiler
    return [ops._record_function_enter_new, ops._record_function_exit._RecordFunction]


dispatch_mode_count = torch._C._len_torch_dispatch_stack
"""A mode's own handler runs outside that mode."""
transforms_are_active = torch._C._are_functorch_transforms_active
"""Whether this code runs inside `vmap` or another of `torch.func`'s transforms."""
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether a tensor belongs to `vmap` or another of `torch.func`'s transforms."""


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` less its Python, which is for `torch.func`'s transforms. None may be on."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_forward_mode() -> bool:
    """Whether this code runs inside `forward_ad.dual_level`."""
    return torch.autograd.forward_ad._current_level >= 0


saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
"""Given True, the pack and unpack hooks that are in force, or None."""
is_any_autocast_on = torch._C._is_any_autocast_enabled


def without_dispatch() -> Any:
    """Inside, neither a dispatch mode nor a subclass's `__torch_dispatch__` is called."""
    return torch._C._DisableTorchDispatch()


def allow_lazy_conjugation() -> None:
    """Call this first in a `__torch_dispatch__` that computes. It lasts until that returns.

    Torch turns these two keys off there, and a kernel's own `conj()` then conjugates nothing.
    """
    torch._C._dispatch_tls_set_dispatch_key_excluded(_CONJUGATE, False)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_NEGATIVE, False)


_CONJUGATE, _NEGATIVE = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative


def without_sole_dispatch_mode() -> Any:
    """For plain tensors. It steps out of the one mode that is on, and stays inside several."""
    is_alone = torch._C._len_torch_dispatch_stack() == 1
    return torch._C._DisableTorchDispatch() if is_alone else nullcontext()


def without_function_modes() -> Any:
    """The public way leaves one mode at a time, and only from inside its own handler."""
    return torch._C.DisableTorchFunction()


@contextmanager
def on_plain_tensors() -> Iterator[None]:
    """Inside, no mode sees an operation, and any tensor may be written to, whoever made it."""
    with torch.inference_mode(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def with_python_dispatch() -> Any:
    """`torch.tensor` switches it off while it reads the numbers of a list."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False)


def without_autocast() -> Any:
    """Inside, autocast is off on every kind of device at once."""
    return torch._C._DisableAutocast()


def modes_of_this_thread() -> Callable[[], AbstractContextManager[None]]:
    """What lends another thread this one's modes, such as a default device or a profiler."""
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    functions, dispatches = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()

    @contextmanager
    def adopt() -> Iterator[None]:
        for mode in functions:
            torch._C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            torch._C._push_on_torch_dispatch_stack(mode)
        try:
            yield
        finally:
            while torch._C._len_torch_function_stack():
                torch._C._pop_torch_function_stack()
            while dispatch_mode_count():
                torch._C._pop_torch_dispatch_stack(None)

    return adopt


def without_override_check(func: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to `__torch_function__`.

    The calls inside it still do. `torch.overrides.redispatch_function` is too new to rely on.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    copy = type(func)(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def composite_kernel(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation as autograd would have written it out. `decompose` prefers tracing's forms."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key):
        return func._op_dk(key, *args, **kwargs)
    return func.decompose(*args, **kwargs)


_INTERCEPTING = threading.Lock()
_interceptions: list[None] = []
begin_checkpoint = torch.utils.checkpoint._checkpoint_without_reentrant_generator
"""A generator that pauses while the checkpointed function runs. It takes that, whether to keep
the random state, `context_fn`, the determinism check, `debug` and `early_stop`."""
StopRecomputation = torch.utils.checkpoint._StopRecomputationError


_CHECKPOINT = "_checkpoint_without_reentrant_generator" + "_impl" * (torch.__version__ >= "2.14")
_own_checkpoint = getattr(torch.utils.checkpoint, _CHECKPOINT)


@contextmanager
def intercepting_autograd(current: Callable[[], Any]) -> Iterator[None]:
    """No mode sees `Function.apply` or `checkpoint`. Inside, they go to `current()`, if not None.

    That has the methods `apply(cls, *args)` and `checkpoint`, which is like `begin_checkpoint`.
    """

    def checkpoint(*args: Any, **options: Any) -> Any:
        if (handler := current()) is None:
            return _own_checkpoint(*args, **options)
        if not _CHECKPOINT.endswith("_impl"):
            return handler.checkpoint(*args, **options)
        names = "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"
        return handler.checkpoint(args[0], *map(options.get, names), *args[1], **args[2])

    metaclass: Any = torch.autograd.function.FunctionMeta
    with _INTERCEPTING:
        if not _interceptions:
            metaclass.__getattribute__ = _diverting_forward(current)
            setattr(torch.utils.checkpoint, _CHECKPOINT, checkpoint)
        _interceptions.append(None)
    try:
        yield
    finally:
        with _INTERCEPTING:
            _interceptions.pop()
            if not _interceptions:
                del metaclass.__getattribute__
                setattr(torch.utils.checkpoint, _CHECKPOINT, _own_checkpoint)


def _diverting_forward(current: Callable[[], Any]) -> Callable[[type, str], Any]:
    """`apply` is C++, and is often bound at import, so no patch of it would be seen.

    But it asks the class for `_backward_cls`, then for `forward`, and after calling that for
    `setup_context`, if the class has its own.
    """
    applying = threading.local()

    def attribute(cls: type, name: str) -> Any:
        if name == "_backward_cls" and not transforms_are_active():
            applying.next, applying.has_grad = (
                (current() and cls, "forward"),
                torch.is_grad_enabled(),
            )
        elif getattr(applying, "next", None) == (cls, name):
            applying.next = None
            return partial(forward, cls, applying.has_grad) if name == "forward" else mark_dirty
        return type.__getattribute__(cls, name)

    def forward(cls: Any, has_grad: bool, *args: Any, **kwargs: Any) -> Any:
        takes_context = cls.setup_context is torch.autograd.Function.setup_context
        with torch.set_grad_enabled(has_grad):
            result = current().apply(cls, *args[takes_context:], **kwargs)
        if takes_context:
            mark_dirty(args[0], args[1:], result)
        else:
            applying.next = cls, "setup_context"
        return result

    def mark_dirty(ctx: Any, inputs: Sequence[Any], result: Any) -> None:
        """Or torch would give a detached view of an input that was changed in place."""
        outputs = filter(torch.is_tensor, result if isinstance(result, tuple) else (result,))
        ctx.mark_dirty(*(output for output in outputs if any(output is x for x in inputs)))

    return attribute


def in_backward() -> bool:
    """Whether autograd's engine is running this code."""
    return torch._C._current_graph_task_id() != -1


backward_pass_number = torch._C._current_graph_task_id


def after_backward(callback: Callable[[], None]) -> None:
    """Have it called at the end of the backward pass that is running, as DDP does for itself."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def leaf_being_accumulated() -> Any:
    """In a hook on a leaf's gradient, that leaf. The hook is given the gradient alone."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def backward_keeps_graph() -> bool:
    """The `retain_graph` of the backward pass that is running."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def leaf_in_backward() -> Any:
    """The leaf that gets the first gradient of the running autograd node, if a leaf does."""
    node = torch._C._current_autograd_node()
    edges = node.next_functions if node is not None else ()
    return getattr(edges[0][0], "variable", None) if edges else None


def device_mesh(device_type: str, ranks: Any, names: Any, rank: int, groups: Any) -> Any:
    """Torch's mesh on process groups that exist. `from_group` needs their ranks to be sorted."""
    from torch.distributed.device_mesh import DeviceMesh

    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=rank)
    mesh._dim_group_names = [group.group_name for group in groups]
    getattr(mesh, "_pg_registry", {}).update({group.group_name: group for group in groups})
    return mesh


def dtensor_spec(mesh: Any, placements: Any, tensor: torch.Tensor) -> Any:
    """What torch's own tools, such as its checkpoints, read off a DTensor."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, placements, TensorMeta(tensor.shape, tensor.stride(), tensor.dtype))


def finished_work() -> Any:
    """What a collective gives to wait on, for one that was not run. No public class can be made."""
    from torch._C._distributed_c10d import FakeWork

    return FakeWork().boxed()


_SPARE_AUTOCAST = torch._C._dispatch_key_parse("AutocastIPU")
"""A key that comes before the CPU's autocast, and that no tensor of ours has."""


def autocast_operations(device_type: str) -> list[Any]:
    """The overloads that autocast has a rule for on that device. Only the dispatcher lists them."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type.upper()}")
    parts = (name[6:].partition(".") for name in sorted(names) if name.startswith("aten::"))
    return [
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    ]


def register_before_cpu_autocast(rules: dict[Any, Callable[..., Any] | None]) -> None:
    """Rules to take the place of the CPU's autocast, inside `before_cpu_autocast` and nowhere else.

    With None, an operation is passed on as it is, and autocast stays on for those that it calls.
    Unlike a torch function mode, a dispatch key sees what composite operations are made of.
    """

    below_autocast = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.AutocastCPU)

    def kernel_for(op: Any, rule: Callable[..., Any] | None) -> Callable[..., Any]:
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                if rule is not None and torch.is_autocast_enabled("cpu"):
                    with without_autocast():
                        return rule(*args, **kwargs)
                return op.redispatch(keys & below_autocast, *args, **kwargs)

        return kernel

    others, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _SPARE_AUTOCAST.name)
    for op, rule in rules.items():
        ours.impl(op, kernel_for(op, rule), _SPARE_AUTOCAST.name, with_keyset=True)
    _LIBRARIES.extend((others, ours))


@contextmanager
def before_cpu_autocast() -> Iterator[None]:
    """In this thread, and in a backward pass that it starts."""
    with (
        torch._C._IncludeDispatchKeyGuard(_SPARE_AUTOCAST),
        torch._C._SetExcludeDispatchKeyGuard(_SPARE_AUTOCAST, False),
    ):
        yield


def ctc_kernels() -> tuple[Any, Any]:
    """The forward and the backward half of `ctc_loss`, which only autograd calls apart."""
    return torch.ops.aten._ctc_loss, torch.ops.aten._ctc_loss_backward


no_torch_function: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that wants to see only the operations below autograd."""
