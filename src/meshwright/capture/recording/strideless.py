"""Functions that torch writes with `as_strided` or a raw pointer, written without them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright._torch import tree_leaves


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        return x.fill_diagonal_(fill_value, wrap)  # torch words the error
    first, *others = (
        torch.arange(size, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim))
        for dim, size in enumerate(x.shape)
    )
    first = first % (x.shape[1] + 1) if wrap else first
    chosen = first == others[0]
    for other in others[1:]:
        chosen = chosen & (first == other)
    return x.masked_fill_(chosen, fill_value)


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    is_complex = input.is_complex() or (window is not None and window.is_complex())
    if (
        input.ndim not in (1, 2)
        or not (0 < width <= n_fft and hop > 0)
        or (window is not None and window.shape != (width,))
        or (onesided if is_complex else return_complex is None)
        or (center and align_to_window is not None)
    ):
        given = (hop_length, win_length, window, center, pad_mode, normalized, onesided)
        return torch.stft(input, n_fft, *given, return_complex, align_to_window)  # for the error
    signals, left = input.reshape(-1, 1, input.shape[-1]), (n_fft - width) // 2
    if center:
        signals = F.pad(signals, (n_fft // 2, n_fft // 2), pad_mode)
    elif align_to_window:
        signals = F.pad(signals, (left, n_fft - width - left))
    frames = signals.squeeze(1).unfold(1, n_fft, hop)
    if window is None and width < n_fft:
        window = torch.ones(width, dtype=input.dtype, device=input.device)
    if window is not None:
        frames = frames * F.pad(window, (left, n_fft - width - left))
    transform = torch.fft.fft if is_complex or onesided is False else torch.fft.rfft
    spectra = transform(frames, norm="ortho" if normalized else None).transpose(1, 2)
    spectra = spectra.squeeze(0) if input.ndim == 1 else spectra
    return torch.view_as_real(spectra) if return_complex is False else spectra


def _tensor_split(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "tensor_indices_or_sections" in kwargs:
        args = (kwargs.pop("tensor_indices_or_sections"), *args)
    if args and isinstance(args[0], Tensor) and args[0].dtype == torch.int64:
        args = (args[0].tolist(), *args[1:])
    return torch.tensor_split(input, *args, **kwargs)


def _from_list(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([a, b])` and its kin read the memory of the tensors in the list."""
    data = kwargs["data"] if "data" in kwargs else args[-1]
    if not isinstance(data, list | tuple) or not any(map(torch.is_tensor, tree_leaves(data))):
        return func(*args, **kwargs)

    def joined(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack(list(map(joined, item)))
        return (
            item.detach().reshape(()) if torch.is_tensor(item) else torch.tensor(item, dtype=dtype)
        )

    dtype = kwargs.get("dtype") or (args[0].dtype if func is Tensor.new_tensor else None)
    return joined(data).to(dtype=dtype).requires_grad_(kwargs.get("requires_grad", False))


STRIDELESS: dict[Any, Callable[..., Any]] = {
    Tensor.fill_diagonal_: _fill_diagonal,
    **{f: partial(_from_list, f) for f in (torch.tensor, torch.as_tensor, Tensor.new_tensor)},
    torch.stft: _stft,
    Tensor.stft: _stft,
    torch.tensor_split: _tensor_split,
    Tensor.tensor_split: _tensor_split,
}
