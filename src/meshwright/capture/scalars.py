"""Python numbers as inputs of a graph, so that one that changes costs no new capture.

Most torch functions read a number when they are called. Each function here has a form that takes
it as a 0-dim tensor instead. Other functions' numbers are constants of the graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright._torch import tree_leaves, tree_map_only
from meshwright.ir.schemas import is_in_place
from meshwright.rules.decompositions.attention import attention


@dataclass(frozen=True)
class Number:
    """An argument's value in this step, and a tensor of it: the graph's input if it `varies`."""

    value: Any
    tensor: Tensor
    varies: bool


class Form(NamedTuple):
    """`call(func, args, kwargs)` gets a `Number` for each argument of one of the `types`."""

    call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    types: tuple[type, ...] = (float,)
    in_lists: bool = False


FORMS: dict[Any, Form] = {}


def _functions(names: str) -> list[Any]:
    """The functions and methods of those names, with their in-place and operator forms."""
    spellings = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    return [
        getattr(home, spelling.format(name))
        for name in names.split()
        for spelling in spellings
        for home in (torch, Tensor, F)
        if callable(getattr(home, spelling.format(name), None))
    ]


def _each(convert: Callable[[Number], Any], tree: Any) -> Any:
    return tree_map_only(Number, convert, tree)


def with_tensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a function that takes tensors as they are, such as an array's in an index."""
    args, kwargs = _each(lambda number: number.tensor, (args, kwargs))
    return func(*args, **kwargs)


def _formula(formula: Callable[..., Tensor] | None, func: Any, args: Any, kwargs: Any) -> Tensor:
    """Computed as torch's kernels do, in 32 bits or more, and then given their result's type.

    With no formula, the function itself takes tensors.
    """
    writes = is_in_place(func.__name__, kwargs)
    plain_args, plain_kwargs = _each(lambda number: number.value, (args, kwargs))
    like = args[0] if writes else func(*plain_args, **plain_kwargs)
    dtypes = [t.dtype for t in tree_leaves((plain_args, plain_kwargs)) if isinstance(t, Tensor)]
    real = reduce(torch.promote_types, [*dtypes, like.dtype, torch.float32]).to_real()

    def wide(item: Any) -> Any:
        if isinstance(item, Number):
            is_real = item.tensor.is_floating_point() or like.is_floating_point()
            return item.tensor.to(real) if is_real else item.tensor
        return item.to(real) if isinstance(item, Tensor) and item.is_floating_point() else item

    wide_args, options = list(map(wide, args)), {name: wide(x) for name, x in kwargs.items()}
    options.pop("inplace", None)
    if writes:
        wide_args[0] = wide_args[0].clone()
    with torch.autocast("cpu", enabled=False):
        result = (formula or func)(*wide_args, **options)
    return like.copy_(result) if writes else result.to(like.dtype)


def _enter(names: str, formula: Callable[..., Tensor] | None, *types: type) -> None:
    form = Form(partial(_formula, formula), types or (float,))
    FORMS.update(dict.fromkeys(_functions(names), form))


def _with_alpha(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    def scaled(input: Any, other: Any, *, alpha: Any = None, **options: Any) -> Tensor:
        return func(input, other if alpha is None else other * alpha, **options)

    return _formula(scaled, func, args, kwargs)


def _reduced(terms: Tensor, reduction: str) -> Tensor:
    return terms if reduction == "none" else terms.sum() if reduction == "sum" else terms.mean()


def _reduction(size_average: Any = None, reduce: Any = None, reduction: str = "mean") -> str:
    """What a loss's older keywords mean."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _huber(x: Tensor, y: Tensor, reduction: str, delta: Tensor, weight: Any = None) -> Tensor:
    error = (x - y).abs()
    terms = torch.where(error < delta, 0.5 * error.square(), delta * (error - 0.5 * delta))
    return _reduced(terms if weight is None else terms * weight, reduction)


def _smooth_l1(x: Tensor, y: Tensor, beta: Tensor, **options: Any) -> Tensor:
    error = (x - y).abs()
    square = 0.5 * error.square() / torch.where(beta > 0, beta, 1)
    return _reduced(torch.where(error < beta, square, error - 0.5 * beta), _reduction(**options))


def _cross_entropy(*args: Any, label_smoothing: Tensor, **options: Any) -> Tensor:
    loss: Callable[..., Tensor] = partial(F.cross_entropy, *args, **options)
    sharp, flat = loss(label_smoothing=0.0), loss(label_smoothing=1.0)
    return (1 - label_smoothing) * sharp + torch.where(
        label_smoothing > 0, label_smoothing * flat, 0
    )


def _ranking(a: Tensor, b: Tensor, target: Tensor, margin: Tensor, **options: Any) -> Tensor:
    return _reduced((margin - target * (a - b)).clamp_min(0), _reduction(**options))


def _hinge(x: Tensor, target: Tensor, margin: Tensor, **options: Any) -> Tensor:
    apart = torch.where(target != 1, (margin - x).clamp_min(0), 0)
    return _reduced(apart + torch.where(target != -1, x, 0), _reduction(**options))


def _cosine(a: Tensor, b: Tensor, target: Tensor, margin: Tensor, **options: Any) -> Tensor:
    cosine = 1 - F.cosine_embedding_loss(a, b, torch.ones_like(target), reduction="none")
    apart = torch.where(target == -1, (cosine - margin).clamp_min(0), 0)
    return _reduced(apart + torch.where(target == 1, 1 - cosine, 0), _reduction(**options))


def _triplet(
    anchor: Tensor, near: Tensor, far: Tensor, margin: Tensor, p: Any, eps: Any, **options: Any
) -> Tensor:
    def distance(a: Tensor, b: Tensor) -> Tensor:
        return (a - b + eps).abs().pow(p).sum(-1).pow(1 / p)

    apart = distance(anchor, far)
    if options.pop("swap"):
        apart = torch.minimum(apart, distance(near, far))
    return _reduced((margin + distance(anchor, near) - apart).clamp_min(0), _reduction(**options))


def _dropout(x: Tensor, p: Tensor, training: bool = True, *, dims: int = 0) -> Tensor:
    """Whole channels are dropped along the last `dims` dimensions."""
    if not training:
        return x
    dims = x.ndim - 2 if dims == 2 else dims  # Torch takes no input of dropout2d as unbatched.
    kept = torch.rand((*x.shape[: x.ndim - dims], *[1] * dims)) < (1 - p).float()
    scale = (1 / torch.where(p < 1, 1 - p, 1)).to(torch.promote_types(x.dtype, torch.float32))
    return (x * (kept * scale)).to(x.dtype)


def _uniform(x: Tensor, low: Any = 0, to: Any = 1, **options: Any) -> Tensor:
    low = options.pop("from", low)
    return torch.rand(x.shape, **options) * (to - low) + low


def _normal_like(x: Tensor, mean: Any = 0, std: Any = 1, **options: Any) -> Tensor:
    return torch.randn(x.shape, **options) * std + mean


def _bernoulli(x: Tensor, p: Tensor, **options: Any) -> Tensor:
    return torch.rand(x.shape, **options) < p.float()


def _softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > threshold, x, F.softplus(scaled, threshold=80) / beta)


def _drawing(formula: Callable[..., Tensor], func: Any, args: Any, kwargs: Any) -> Tensor:
    """Like `_formula`, which would draw once more to find the type."""
    options = {name: item for name, item in kwargs.items() if name != "inplace"}
    result = with_tensors(formula, args, options)
    return args[0].copy_(result) if is_in_place(func.__name__, kwargs) else result.to(args[0].dtype)


def _normal(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    def draw(mean: Any = 0, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
        if size is None:
            like = mean + std
            size, options["dtype"] = like.shape, options.get("dtype", like.dtype)
        noise = torch.randn(size, **options)
        return (noise * std + mean).to(noise.dtype)

    return with_tensors(draw, args, kwargs)


def _filled(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """`full` and its kin."""
    number = next(item for item in (*args, *kwargs.values()) if isinstance(item, Number))
    args, kwargs = _each(lambda number: number.value, (args, kwargs))
    return _holding(func(*args, **kwargs), number.tensor)


def _from_data(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """`torch.tensor` and its kin."""

    def joined(item: Any) -> Tensor:
        if isinstance(item, Number):
            return item.tensor.to(result.dtype)
        if isinstance(item, list | tuple):
            return torch.stack(list(map(joined, item)))
        return torch.as_tensor(item, dtype=result.dtype)

    plain_args, plain_kwargs = _each(lambda number: number.value, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    return _holding(result, joined(kwargs["data"] if "data" in kwargs else args[-1]))


def _holding(result: Tensor, value: Tensor) -> Tensor:
    with torch.no_grad():
        return result.copy_(value)


def _attention(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The scale goes into the queries. With dropout, attention is unfused in any case."""
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
    given = dict(zip(names, args)) | kwargs
    given |= {n: x.value for n, x in given.items() if isinstance(x, Number) and not x.varies}
    if isinstance(given.get("scale"), Number):
        given["query"] = _formula(None, torch.mul, (given["query"], given["scale"]), {})
        given["scale"] = 1.0
    if not isinstance(given.get("dropout_p"), Number):
        return func(**given)
    given["dropout_p"] = partial(_dropout, p=given["dropout_p"].tensor)
    return attention(None, **given)


def _assigned(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    target, index, value = _each(lambda number: number.tensor, args)
    target[index] = value.to(target.dtype)


_enter(
    "mul multiply div divide truediv true_divide floordiv floor_divide pow mod remainder fmod "
    "lt le gt ge eq ne less less_equal greater greater_equal where lerp xlogy "
    "clamp clip clamp_min clamp_max",
    None,
    float,
    int,
)
FORMS.update(dict.fromkeys(_functions("add sub subtract rsub"), Form(_with_alpha, (float, int))))
_enter("masked_fill", lambda input, mask, value: torch.where(mask, value, input), float, int)
_enter("fill", lambda input, value: value.expand(input.shape), float, int)
_enter("addcmul", lambda x, tensor1, tensor2, value: x + value * tensor1 * tensor2)
_enter("addcdiv", lambda x, tensor1, tensor2, value: x + value * tensor1 / tensor2)
_enter("leaky_relu", lambda x, negative_slope: torch.where(x > 0, x, x * negative_slope))
_enter("elu", lambda x, alpha: torch.where(x > 0, x, alpha * x.clamp_max(0).expm1()))
_enter("celu", lambda x, alpha: torch.where(x > 0, x, alpha * (x.clamp_max(0) / alpha).expm1()))
_enter("threshold", lambda x, threshold, value: torch.where(x <= threshold, value, x))
_enter("huber_loss", _huber)
_enter("smooth_l1_loss", _smooth_l1)
_enter("cross_entropy", _cross_entropy)
_enter("margin_ranking_loss", _ranking)
_enter("hinge_embedding_loss", _hinge)
_enter("cosine_embedding_loss", _cosine)
_enter("triplet_margin_loss", _triplet)
_enter(
    "hardtanh",
    lambda x, min_val, max_val: torch.where(
        x <= min_val, min_val, torch.where(x >= max_val, max_val, x)
    ),
)
_enter("softshrink", lambda x, lambd: torch.where(x.abs() > lambd, x - x.sign() * lambd, 0))
_enter("hardshrink", lambda x, lambd: torch.where(x.abs() > lambd, x, 0))
_enter("softplus", _softplus, float, int)
FORMS.update(
    {
        F.dropout: Form(partial(_drawing, _dropout)),
        F.dropout1d: Form(partial(_drawing, partial(_dropout, dims=1))),
        F.dropout2d: Form(partial(_drawing, partial(_dropout, dims=2))),
        F.dropout3d: Form(partial(_drawing, partial(_dropout, dims=3))),
        F.gumbel_softmax: Form(with_tensors),
        F.scaled_dot_product_attention: Form(_attention),
        Tensor.uniform_: Form(partial(_drawing, _uniform)),
        Tensor.normal_: Form(partial(_drawing, _normal_like)),
        Tensor.bernoulli_: Form(partial(_drawing, _bernoulli)),
        Tensor.__setitem__: Form(_assigned),
        torch.normal: Form(_normal),
    }
)
FORMS.update(
    dict.fromkeys(_functions("full full_like new_full scalar_tensor"), Form(_filled, (float, int)))
)
FORMS.update(
    dict.fromkeys(_functions("tensor as_tensor new_tensor"), Form(_from_data, (float, int), True))
)
