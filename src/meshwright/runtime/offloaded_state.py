"""With `offload_optimizer`, the optimizer's state lives in the host's pinned memory.

The update itself stays on the device, and is torch's own. It takes the weights a piece at a time.
While one piece is updated, the state of the next comes up and that of the last goes down, so the
device holds the state of three pieces. The host only queues this work.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.backends.async_copies import Copy, Moment, host_tensor, in_host_memory
from meshwright.backends.registry import backend_of
from meshwright.runtime.optimizer_kinds import AnyOptimizer, parameters_of, step_alone

PIECES_ON_DEVICE = 3
_PER_ELEMENT = frozenset(
    {
        *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum"),
        *("square_avg", "acc_delta", "grad_avg", "prev", "step_size", "ax"),
    }
)
"""What torch's elementwise optimizers keep for each weight. A hook's entries stay on the device."""


def is_offloaded(key: str, entry: Any) -> bool:
    """Of an entry of a parameter's state."""
    return key in _PER_ELEMENT and isinstance(entry, Tensor) and entry.ndim > 0


class _Piece(NamedTuple):
    """Some elements of a weight. All its pieces share `on_host`, which the first one may fill."""

    group: Mapping[str, Any]
    weight: Tensor
    elements: slice
    on_host: dict[str, Tensor]


class OffloadedState:
    """Its methods are called while the optimizer holds this rank's shares of the weights."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._updated: Moment | None = None

    def wait(self) -> None:
        """Before the host reads or writes the state, which the last update may still be sending."""
        if self._updated is not None:
            self._updated.wait()
            self._updated = None

    def take_in(self) -> None:
        """Move to pinned memory what has come from elsewhere, such as from a checkpoint."""
        for state in self._optimizer.state.values():
            for key in (key for key, entry in state.items() if is_offloaded(key, entry)):
                state[key] = in_host_memory(state[key], self._device)

    @torch.no_grad()
    def step(self) -> None:
        """Update the weights that have a gradient, and drop that, so that `step` skips them."""
        pieces = list(self._pieces())
        arriving, leaving = [self._fetch(piece) for piece in pieces[:1]], list[Copy]()
        for number, piece in enumerate(pieces):
            arriving += map(self._fetch, pieces[number + 1 : number + 2])
            leaving.append(self._update(piece, *arriving.pop(0)))
            if len(leaving) > 1:
                leaving.pop(0).finish()
        for copy in leaving:
            copy.finish()
        self._updated = Moment(self._device)

    def _pieces(self) -> Iterator[_Piece]:
        size = backend_of(self._device.type).fill_elements
        for group in self._optimizer.param_groups:
            for weight in (w for w in group["params"] if w.grad is not None and w.ndim):
                on_host: dict[str, Tensor] = {}
                for start in range(0, weight.numel(), size):
                    yield _Piece(group, weight, slice(start, start + size), on_host)

    def _fetch(self, piece: _Piece) -> tuple[dict[str, Any], Copy]:
        state = self._optimizer.state.get(piece.weight, {})
        piece.on_host.update((k, entry) for k, entry in state.items() if is_offloaded(k, entry))
        sources = {k: state[k].view(-1)[piece.elements] for k in piece.on_host if k in state}
        own = {k: torch.empty_like(source, device=self._device) for k, source in sources.items()}
        return own, Copy([(own[key], sources[key]) for key in own], self._device, "to device")

    def _update(self, piece: _Piece, own: dict[str, Any], arrival: Copy) -> Copy:
        """Each piece starts from the same counters, and the last one keeps what becomes of them."""
        group, weight, elements, on_host = piece
        state, is_last = self._optimizer.state[weight], elements.stop >= weight.numel()
        counters = {k: t for k, t in state.items() if isinstance(t, Tensor) and not t.ndim}
        own |= counters if is_last else {key: t.clone() for key, t in counters.items()}
        assert weight.grad is not None
        part = weight.detach().view(-1)[elements]
        part.grad = weight.grad.view(-1)[elements]
        arrival.finish()
        own = step_alone(self._optimizer, group, part, own)
        leaving = {key: entry for key, entry in own.items() if is_offloaded(key, entry)}
        for key in leaving.keys() - on_host.keys():
            on_host[key] = host_tensor(weight.shape, leaving[key].dtype, self._device)
        if is_last:
            state.update(own | on_host)
            weight.grad = None
        pairs = [(on_host[key].view(-1)[elements], entry) for key, entry in leaving.items()]
        return Copy(pairs, self._device, "to host")


def load_past_the_device(optimizer: AnyOptimizer, saved: Mapping[str, Any]) -> None:
    """As `load_state_dict`, which would put all of the state on the device at once."""
    rest = {
        number: {key: None if is_offloaded(key, entry) else entry for key, entry in state.items()}
        for number, state in saved["state"].items()
    }
    optimizer.load_state_dict({**saved, "state": rest})
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    states = optimizer.state
    for number, weight in zip(numbers, parameters_of(optimizer)):
        for key, entry in saved["state"].get(number, {}).items():
            if is_offloaded(key, entry):
                states[weight][key] = entry.to(dtype=weight.dtype)
