"""An optimizer in the user's own loop.

Any torch optimizer works on distributed parameters as it is, since it sees whole tensors. What
`shard_optimizer` adds are hooks around `step`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright import _torch
from meshwright.comm.checksums import checksum
from meshwright.comm.transport import Transport, digest
from meshwright.dynamic import buckets, lockstep
from meshwright.dynamic.buckets import Redistribution
from meshwright.dynamic.randomness import RandomKeys
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, copy_in, layout_of, mesh_of, name_of, shards_of
from meshwright.errors import InputError, ShardingError, UnsupportedError
from meshwright.job.current import current_transport
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import on_one_device
from meshwright.layout.placement import Layout
from meshwright.runtime.optimizer_kinds import AnyOptimizer, each_of
from meshwright.semi_auto import prefetching
from meshwright.semi_auto.gradient_buckets import GradientBuckets
from meshwright.semi_auto.gradients import finish_gradients, in_common_order, update_layout
from meshwright.semi_auto.shard_tensor import marked_from
from meshwright.semi_auto.sharding_stages import ShardingStage1, share_out

O = TypeVar("O", bound=Optimizer)  # noqa: E741
S = TypeVar("S")
ShardFn = Callable[[str, Tensor, Tensor], Tensor]
_HOOKS = "_meshwright_hooks"


@on_one_device()
def shard_optimizer(
    optimizer: O,
    shard_fn: ShardingStage1 | ShardFn | None = None,
    gradient_accumulation_steps: int = 1,
) -> O:
    """Prepare an optimizer for distributed parameters, in place. Every rank calls this.

    The ranks' gradients are then summed in buckets, during the backward pass. The state has the
    layout of its parameter. Plain parameters take rank 0's values, and random operations in the
    model take rank 0's seed.

    Args:
        optimizer: Any torch optimizer, built after the model was marked.
        shard_fn: `ShardingStage1()`, `ShardingStage2()` or `ShardingStage3()`. Or a function
            `shard_fn(name, parameter, state)`, which marks a state of its parameter's shape.
        gradient_accumulation_steps: How many backward passes precede a step. Any number may,
            whatever is given here: the optimizer counts them.
    """
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"shard_optimizer got a {type(optimizer).__name__}. Give a torch optimizer."
        )
    is_function = callable(shard_fn) and not isinstance(shard_fn, type)
    if not is_function and not isinstance(shard_fn, ShardingStage1 | None):
        raise UnsupportedError(
            f"shard_fn is {shard_fn!r}. Give ShardingStage1(), ShardingStage2(), ShardingStage3(), "
            "a function of (name, parameter, state), or None."
        )
    if not isinstance(gradient_accumulation_steps, int) or gradient_accumulation_steps < 1:
        raise InputError(
            f"gradient_accumulation_steps is {gradient_accumulation_steps!r}. Give 1 or more."
        )
    hooks = vars(optimizer).get(_HOOKS)
    if hooks is None:
        hooks = vars(optimizer)[_HOOKS] = _Hooks(optimizer)
    if shard_fn is not None and shard_fn != hooks.sharding:
        if hooks.sharding is not None:
            raise ShardingError(
                f"the optimizer already has {hooks.sharding}, and cannot also have {shard_fn}. "
                "Give it one stage."
            )
        if isinstance(shard_fn, ShardingStage1):
            hooks.state_layouts = share_out(shard_fn, _parameters(optimizer))
            hooks.gradients.stage = shard_fn.stage
        hooks.sharding = shard_fn
    return optimizer


def sharding_of(optimizer: AnyOptimizer | None) -> ShardingStage1 | None:
    """The stage that `shard_optimizer` was given. The optimizers of one run must agree."""
    found = {getattr(vars(each).get(_HOOKS), "sharding", None) for each in each_of(optimizer)}
    if any(map(callable, found)):
        raise UnsupportedError(
            "a run lays out the optimizer's state itself, and cannot follow a function as "
            "shard_fn. Give shard_optimizer a ShardingStage1(), or use your own training loop."
        )
    if len(found) > 1:
        raise ShardingError("the optimizers have different sharding stages. Give all the same one.")
    return next(iter(found), None)


def release(optimizer: Optimizer) -> None:
    """Take off the hooks of `shard_optimizer`, for a run that takes over."""
    for handle in getattr(vars(optimizer).pop(_HOOKS, None), "handles", ()):
        handle.remove()


def shard_scaler(scaler: S) -> S:
    """A `torch.amp.GradScaler` for distributed gradients: all ranks skip the same steps.

    Checking distributed gradients for overflow always gives the answer of the whole job, so the
    scaler comes back as it is.
    """
    if not isinstance(scaler, torch.amp.GradScaler):
        raise InputError(
            f"shard_scaler got a {type(scaler).__name__}. Give a torch.amp.GradScaler."
        )
    return scaler


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return in_common_order(p for group in optimizer.param_groups for p in group["params"])


class _Hooks:
    def __init__(self, optimizer: Optimizer) -> None:
        parameters = _parameters(optimizer)
        _check_marks(parameters)
        marked = next((p for p in parameters if isinstance(p, MeshTensor)), None)
        transport = current_transport() if marked is None else shards_of(marked).transport
        _copy_from_rank_0([p for p in parameters if not isinstance(p, MeshTensor)], transport)
        self._lockstep = lockstep.of(transport)
        self.sharding: ShardingStage1 | ShardFn | None = None
        self._marks: dict[tuple[Tensor, str], tuple[Layout, ProcessMesh] | None] = {}
        self.state_layouts: dict[Tensor, tuple[Layout, ProcessMesh]] = {}
        self._whole: dict[Shards, Piece] = {}
        self._draws = RandomKeys(transport.broadcast_object(torch.initial_seed()))
        self._draws.serve(parameters)
        self.gradients = GradientBuckets(parameters, transport)
        self.handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
            optimizer.register_state_dict_post_hook(self._save),
            optimizer.register_load_state_dict_pre_hook(self._load),
        ]

    @torch.no_grad()
    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = _parameters(optimizer)
        prefetching.end_step(shards_of(p) for p in parameters if isinstance(p, MeshTensor))
        with _torch.without_torch_function():
            finish_gradients(parameters)
            self._lockstep.before_update()
            self.gradients.end_step()
            self._place_state(optimizer, parameters)
            for parameter in parameters:
                layout = update_layout(parameter)
                if parameter.grad is not None and layout and layout != layout_of(parameter):
                    shards = shards_of(parameter)
                    self._whole[shards] = shards.piece
                    shards.replace(Piece(shards.read(layout), layout))

    @torch.no_grad()
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        """The new weights arrive before `step` ends, since the user may hold their pieces."""
        wholes = self._whole.items()
        gathers = [Redistribution(own, whole.layout, into=whole.local) for own, whole in wholes]
        buckets.carry_out(gathers, buckets.start)
        for shards, whole in wholes:
            shards.replace(whole)
        self._whole.clear()
        with _torch.without_torch_function():
            self._place_state(optimizer, _parameters(optimizer))
        self._draws.begin(self._draws.step + 1)

    def _place_state(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """State that was loaded, or made from a plain parameter, may be in another layout."""
        for parameter in parameters:
            usual = self.state_layouts.get(parameter) or _place_of(parameter)
            state = optimizer.state.get(parameter, {})
            for name, item in state.items():
                fits = isinstance(item, Tensor) and item.ndim and item.shape == parameter.shape
                if not fits or not (place := self._mark(name, parameter, item) or usual):
                    continue
                layout, mesh = place
                if not (isinstance(item, MeshTensor) and layout_of(item) == layout):
                    state[name] = copy_in(item, layout, mesh.transport)

    def _mark(
        self, name: str, parameter: Tensor, state: Tensor
    ) -> tuple[Layout, ProcessMesh] | None:
        """Where the user's function puts a state. It is asked once for each."""
        if callable(self.sharding) and (parameter, name) not in self._marks:
            with _torch.with_torch_function():
                marked = self.sharding(name, parameter, state)
            if not isinstance(marked, Tensor) or marked.shape != state.shape:
                raise ShardingError(
                    f'shard_fn gives {name_of(marked)} for the state "{name}" of '
                    f"{name_of(parameter)}. Return the state, or shard_tensor of it."
                )
            self._marks[parameter, name] = _place_of(marked)
        return self._marks.get((parameter, name))

    def _save(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        state["random"] = {"seed": self._draws.seed, "step": self._draws.step}

    def _load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if "random" in state:
            self._draws.seed = state["random"]["seed"]
            self._draws.begin(state["random"]["step"])


def _place_of(tensor: Tensor) -> tuple[Layout, ProcessMesh] | None:
    if not isinstance(tensor, MeshTensor):
        return None
    return layout_of(tensor).reduced(), mesh_of(tensor)


def _check_marks(parameters: list[Tensor]) -> None:
    seen: dict[object, Tensor] = {}
    for parameter in parameters:
        origin = marked_from(parameter)
        if origin is not None and not isinstance(parameter, MeshTensor):
            raise ShardingError(
                f"the optimizer holds {name_of(parameter)} from before it was marked, and would "
                "not train the marked one. Build the optimizer after marking the model, and put a "
                "marked tied weight into every module that shares it."
            )
        if origin is not None and seen.setdefault(origin, parameter) is not parameter:
            raise ShardingError(
                f"{name_of(parameter)} was marked twice, which has made two parameters of a tied "
                "one. Mark it once and assign the result to both modules, or use shard_layer."
            )


def _copy_from_rank_0(parameters: list[Tensor], transport: Transport) -> None:
    """Where the ranks hold the same ones already, their order does not matter."""
    if transport.world_size == 1:
        return
    held = sorted((p.shape, 0 if p.is_meta else checksum(p)) for p in parameters)
    if transport.same_everywhere(digest(held)):
        return
    if not transport.same_everywhere(digest([parameter.shape for parameter in parameters])):
        raise ShardingError(
            "the ranks give shard_optimizer plain parameters of different sizes. A plain tensor "
            "is the same on every rank: build the same model on each, and list it in one order."
        )
    for parameter in parameters:
        dense = parameter.detach().contiguous()
        transport.broadcast(dense)
        parameter.detach().copy_(dense)
