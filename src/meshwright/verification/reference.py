"""The reference: the plain model on one device, with torch's own autograd and optimizer."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright.api.batch import Part
from meshwright.api.call import RunCall
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.api.state.initialization import starting_values
from meshwright.capture.precision import LOW_TYPES, widened
from meshwright.capture.transformers_experts import routing_experts
from meshwright.comm.transport import Transport
from meshwright.compiler.fp8_products import fp8_weights
from meshwright.dynamic.ops.plain_random import PlainRandomMode
from meshwright.dynamic.randomness import RandomKeys
from meshwright.dynamic.scope import Scope, entered
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.introspection.python_state import WatchingWrites, rewindable
from meshwright.job.process_transport import job_size
from meshwright.job.unmarked import unmarked
from meshwright.layout.placement import whole
from meshwright.runtime.optimizer_kinds import each_of
from meshwright.strategy import Strategy
from meshwright.verification.case import Case
from meshwright.verification.fp8_reference import Fp8Products
from meshwright.verification.rounding import ChunkedMatmul, SingleRankCollectives, widening
from meshwright.verification.shards import numbers

Tensors = dict[str, Tensor]

_SAME_FUNCTION = 1e-3


class Variant(NamedTuple):
    """How a pass rounds: its products in so many pieces, and its weights nudged by a seed."""

    pieces: int = 1
    nudge: int | None = None


PLAIN = Variant()


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass, on the CPU. Each dict is in the order of execution."""

    results: Tensors
    gradients: Tensors
    buffers: Tensors

    def norm(self) -> float:
        return math.hypot(*(float(numbers(g).norm()) for g in self.gradients.values()))


class Plain(NamedTuple):
    """`seed` is what its run would have. It `widens` 16-bit tensors, as its run would."""

    model: nn.Module
    seed: int
    widens: bool


def plain_model(case: Case, device: torch.device) -> Plain:
    """The unsharded model with its starting weights, in their master type and with no marks."""
    case.seed_generators()
    with _alone():
        model, seed = (case.make_whole or case.make_model)(), torch.initial_seed()
    spec = Specification(model, None, None, None, case.strategy)
    if spec.marks or spec.loose:
        raise InputError(
            f"{next(iter(spec.marks | spec.loose))} was marked outside make_model, so there is no "
            "plain model to compare with. Build and mark the model inside make_model."
        )
    sources = starting_values(spec, None if case.make_whole else case.weights, seed, device)
    for name in spec.slots:
        old = spec.tensor(name)
        new = sources[name](whole(tuple(old.shape))) if name in sources else old.detach()
        dtype = spec.types[name].master if name in spec.types else spec.buffer_type(name).dtype
        new = new.to(device, dtype, copy=True)
        if name not in spec.parameters:
            spec.put(name, new)
        elif old.is_meta:
            spec.put(name, nn.Parameter(new, old.requires_grad))
        else:
            old.data = new
    return Plain(model, seed, spec.widens)


@contextmanager
def _alone() -> Iterator[None]:
    with ExitStack() as stack, unmarked():
        if job_size() > 1:
            stack.enter_context(SingleRankCollectives())
        yield


class OneDevice:
    """With `exact`, it computes in that type throughout, and else in the case's precision."""

    def __init__(self, case: Case, transport: Transport, exact: torch.dtype | None = None) -> None:
        self._case, self._transport, self._wide = case, transport, exact == torch.float64
        with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
            self._model, self._seed, widens = plain_model(case, transport.device)
        self._widens = widens or exact is not None
        if self._wide:
            self._model.double()
        elif exact is not None:
            for tensor in (*self._model.parameters(), *self._model.buffers()):
                tensor.data = widened(tensor.data)
        with _alone():
            self._optimizer = case.make_optimizer(self._model)
        strategy = Strategy() if exact else case.strategy
        self._spec = Specification(
            self._model, self._optimizer, case.loss_fn, case.forward_fn, strategy
        )
        self._exact, self._draws, self._branch = exact, False, case.branch()
        self.updates, self._in_fp8 = 0, frozenset[str]()
        if strategy.precision == "fp8":
            with _alone():
                self._in_fp8 = fp8_weights(Predictor.of(self._spec, case.batch(1)).captured)

    def weights(self) -> Tensors:
        return {name: p.detach().cpu().clone() for name, p in self._spec.parameters.items()}

    def buffers(self) -> Tensors:
        found = ((name, self._spec.tensor(name)) for name in self._spec.buffers)
        return {name: t.detach().cpu().clone() for name, t in found if isinstance(t, Tensor)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._spec.tensor(name).detach().copy_(tensor)

    def update(self, gradients: Mapping[str, Tensor]) -> None:
        self.updates += 1
        self._case.before_update(self._optimizer, self.updates)
        for name, gradient in gradients.items():
            parameter = self._spec.parameters[name]
            parameter.grad = gradient.to(parameter, copy=True)
        for optimizer in each_of(self._spec.optimizer):
            optimizer.step()
        for optimizer in each_of(self._spec.optimizer):
            optimizer.zero_grad()

    def compute(
        self, step: int, variant: Variant = PLAIN, scale: float = 1.0, *, keep: bool = False
    ) -> Pass:
        """With `keep`, what the pass changes in the model stays changed, as in a real step."""
        case = self._case
        roots = self._model, case.loss_fn, case.forward_fn
        with self._branch.entered(), rewindable(*roots) as before:
            while True:
                case.seed_generators(step)
                generators = self._generators()
                try:
                    with WatchingWrites(before):
                        found = self._pass(step, variant, scale)
                except BaseException:
                    before.load()
                    raise
                if self._draws or all(map(torch.equal, generators, self._generators())):
                    break
                if case.accumulate:
                    raise InputError(
                        "the step draws random numbers, and accumulated batches draw other ones "
                        "than one batch. Turn dropout off, or leave out `accumulate`."
                    )
                self._draws = True  # It has used torch's generator. Do it again with ours.
                before.load()
            if not keep:
                before.load()
        return found

    def _generators(self) -> list[Tensor]:
        device = self._transport.device
        on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def _pass(self, step: int, variant: Variant, scale: float) -> Pass:
        spec, device, order = self._spec, self._transport.device, []
        call = RunCall.of("train", self._case.batch(step), {}, spec.real)
        inputs = {name: self._input(part) for name, part in call.parts().items()}
        with ExitStack() as stack:
            stack.enter_context(self._weights_in_use(variant.nudge))
            for name in spec.trained():
                hook = spec.parameters[name].register_post_accumulate_grad_hook(
                    lambda _, name=name: order.append(name)
                )
                stack.callback(hook.remove)
            with self._arithmetic(step, variant):
                results, _ = spec.run(call, inputs, device.type)
                with spec.in_backward(device.type):
                    (results["loss"] * scale).backward()
            found = ((name, spec.parameters[name].grad) for name in dict.fromkeys(order))
            gradients = {
                name: g.to_dense().to("cpu", spec.types[name].master) / scale
                for name, g in found
                if g is not None
            }
        return Pass({n: r.detach().cpu() for n, r in results.items()}, gradients, self.buffers())

    def _input(self, part: Part) -> Tensor:
        tensor = part.local.to(self._transport.device, copy=True)
        tensor = widened(tensor) if self._widens else tensor
        return tensor.double() if self._wide and tensor.dtype == torch.float32 else tensor

    @contextmanager
    def _arithmetic(self, step: int, variant: Variant) -> Iterator[None]:
        with ExitStack() as stack, torch.enable_grad():
            stack.enter_context(_alone())
            # A checkpointed module runs again in the backward pass, and needs this thread's state.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if variant.pieces > 1:
                stack.enter_context(ChunkedMatmul(variant.pieces))
            if self._in_fp8:
                stack.enter_context(Fp8Products(map(self._spec.tensor, self._in_fp8)))
            # Torch's grouped product has no fp64, and would draw by the rows' sorted places.
            stack.enter_context(
                routing_experts(self._model.modules(), *["eager"] * (not self._draws))
            )
            if self._draws:
                scope = Scope(RandomKeys(self._seed, self._model))
                assert scope.draws is not None
                scope.draws.begin(step - 1)
                stack.enter_context(entered(scope, self._transport))
                stack.enter_context(PlainRandomMode(self._transport))
                if self._transport.device.type == "cuda":  # whose fused kernels draw by themselves
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self._exact is not None:
                low = LOW_TYPES.get(self._case.strategy.precision, torch.float32)
                stack.enter_context(widening({low, torch.float32}, self._exact))
            yield

    @contextmanager
    def _weights_in_use(self, nudge: int | None) -> Iterator[None]:
        """A nudge is of the size of rounding errors. It shows what they do at a ReLU's kink."""
        spec, generator = self._spec, torch.Generator().manual_seed(nudge or 0)
        masters = {name: parameter.data for name, parameter in spec.parameters.items()}
        try:
            for name, master in masters.items():
                compute, used = spec.types[name].compute, master
                if nudge is not None and master.is_floating_point():
                    wide = widened(master)
                    size = max(torch.finfo(compute).eps / 2, 4 * torch.finfo(wide.dtype).eps)
                    drawn = torch.rand(wide.shape, generator=generator).to(wide)
                    used = wide + wide * size * (2 * drawn - 1)
                spec.parameters[name].data = used.to(compute)
            yield
        finally:
            for name, master in masters.items():
                spec.parameters[name].grad = None
                spec.parameters[name].data = master


def highest_precision(case: Case, transport: Transport) -> torch.dtype:
    """The type of the reference: fp64, unless the model fails or is another function in it."""
    try:
        narrow = OneDevice(case, transport, torch.float32).compute(1)
    except (AttributeError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the model or the loss fails on one device, with its marks off: {error!r}. Every "
            "tensor is plain there, so use unshard_dtensor and dtensor_to_local in place of "
            "DTensor's methods. Give each keyword of loss_fn a default."
        ) from error
    try:
        wide = OneDevice(case, transport, torch.float64).compute(1)
    except (RuntimeError, TypeError, AssertionError):
        return torch.float32
    if narrow.gradients.keys() != wide.gradients.keys():
        return torch.float32
    apart = math.hypot(
        *(float((g - narrow.gradients[n]).norm()) for n, g in wide.gradients.items())
    )
    return torch.float64 if apart <= _SAME_FUNCTION * wide.norm() else torch.float32


def train_alone(
    case: Case, transport: Transport, exact: torch.dtype | None = None
) -> tuple[list[float], list[float]]:
    """Train on one device without following another run. Returns the losses and the norms."""
    device, losses, norms = OneDevice(case, transport, exact), [], []
    scaled = case.strategy.precision == "fp16" and exact is None
    scale = case.strategy.loss_scale if scaled else 1.0
    for step in range(1, len(case.batches) + 1):
        found = device.compute(step, scale=scale, keep=True)
        losses.append(float(found.results["loss"]))
        norms.append(found.norm())
        if math.isfinite(norms[-1]):
            factor = case.clip_factor(norms[-1])
            device.update({name: g * factor for name, g in found.gradients.items()})
        else:
            scale /= 2
    return losses, norms
