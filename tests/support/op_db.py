"""Torch's OpInfo samples on split inputs, in both modes, against the same call on plain tensors.

Importing torch's database changes global settings, so only a worker process imports this.
"""

import random
import traceback
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import meshwright as mw
from meshwright.dynamic.ops import dispatch, operands, propagation
from meshwright.errors import CaptureError, UnsupportedError
from meshwright.ir.schemas import op_name
from meshwright.job.simulator import simulate
from support import shared_captures
from support.eager import random_placements, whole

_DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool)
_MOST_ELEMENTS, _MOST_LOOKED_AT = 20_000, 200


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


OPS = {name_of(op): op for op in op_db}


def drawn(count, seed):
    return random.Random(seed).sample(sorted(OPS), count)


def check(names, dynamic, static, seed=0):
    """Try so many samples of each operation. Gives the counts of the outcomes, and the faults.

    An even seed takes real numbers, and an odd one integers, complex numbers or booleans.
    """
    counts, faults = Counter(), []
    with warnings.catch_warnings(action="ignore"), shared_captures.between_simulated_ranks():
        for name in names:
            rng = random.Random(f"{name} {seed}")
            for index, case in enumerate(
                _cases(OPS[name], rng, max(dynamic, static), seed % 2 == 0)
            ):
                for mode, count in ((_dynamic, dynamic), (_static, static)):
                    if index < count:
                        outcome, details = _outcome(mode, case, rng.random())
                        counts[mode.__name__[1:], outcome] += 1
                        if outcome in ("wrong", "crashed"):
                            faults.append(f"{mode.__name__[1:]} {name} {case}: {details}")
    return counts, faults


def run_whole(names, count):
    """For so many samples of each operation in dynamic mode, what runs whole in it.

    That is two sets of names: those that lack a rule, and those of the silent fallback.
    """
    found = []
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(
            dispatch, "on_whole_tensors", wraps=dispatch.on_whole_tensors
        ) as fallback,
    ):
        for name in names:
            rng = random.Random(f"{name} 0")
            for case in _cases(OPS[name], rng, count, plain_types=True):
                caught.clear()
                fallback.reset_mock()
                propagation.choose.cache_clear()  # a call warns when it is first met
                operands._predictions.clear()
                _outcome(_dynamic, case, rng.random())
                texts = [str(warning.message) for warning in caught]
                lacking = {text.split(".")[1] for text in texts if "has no sharding rule" in text}
                found.append((lacking, {op_name(call.args[1]) for call in fallback.call_args_list}))
    return found


class _Draws(TorchDispatchMode):
    """Notes whether a call draws random numbers. Ours are not torch's, so only shapes compare."""

    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


class _Case:
    """One call. Its results are the tensors that it gives, and its operands after it."""

    def __init__(self, op, sample, form):
        args, kwargs, in_place = (sample.input, *sample.args), sample.kwargs, form == "in place"
        if form == "out":
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            made = op(*tree_map_only(Tensor, Tensor.clone, args), **kwargs)
            made = tuple(made) if isinstance(made, tuple) else made
            kwargs = kwargs | {"out": tree_map_only(Tensor, torch.zeros_like, made)}
        self._function, self._in_place = op.inplace_variant if in_place else op, in_place
        self._leaves, self._tree = tree_flatten((args, kwargs))
        self.tensors = [t.detach().clone() for t in self._leaves if isinstance(t, Tensor)]
        self.trained = [t.requires_grad for t in self._leaves if isinstance(t, Tensor)]
        leaves = [t.clone().requires_grad_(wanted) for t, wanted in zip(self.tensors, self.trained)]
        with _Draws() as draws:
            self(leaves)
        self.has_values = not (draws.seen or op.has_nondeterministic_output)
        results = self(leaves)
        self.weights = [torch.randn_like(r) if r.requires_grad else None for r in results]
        self.results = [result.detach() for result in results]
        if (loss := self.loss(results)) is not None:
            loss.backward()
        self.gradients = [leaf.grad for leaf in leaves]

    def __call__(self, tensors):
        copies = [tensor.clone() for tensor in tensors]
        given = iter(copies)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._tree)
        returned = self._function(*args, **kwargs)
        found = tree_leaves(list(returned) if isinstance(returned, tuple) else returned)
        results = [torch.as_tensor(r) for r in found if isinstance(r, Tensor | int | float)]
        results += [copy if self._in_place else copy.detach() for copy in copies]
        return [torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results]

    def loss(self, results):
        terms = [(r * w).sum().double() for r, w in zip(results, self.weights) if w is not None]
        return sum(terms) if terms else None

    def compare(self, results, gradients):
        assert len(results) == len(self.results), "the number of results"
        for index, (found, wanted) in enumerate(zip(results, self.results)):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"type of {index}"
            self._assert_close(found, wanted, f"result {index}")
        for index, (found, wanted, like) in enumerate(zip(gradients, self.gradients, self.tensors)):
            pair = (torch.zeros_like(like) if g is None else g for g in (found, wanted))
            self._assert_close(*pair, f"gradient {index}")

    def _assert_close(self, found, wanted, name):
        if self.has_values:
            torch.testing.assert_close(found, wanted, equal_nan=True, msg=f"{name}: {{}}".format)

    def __str__(self):
        shown = [list(t.shape) if isinstance(t, Tensor) else t for t in self._leaves]
        return "in place " * self._in_place + str(tree_unflatten(shown, self._tree))


def _cases(op, rng, count, plain_types):
    """Samples with something to split come first. Some are in place, or have `out=`."""
    dtypes = [dtype for dtype in _DTYPES if op.supports_dtype(dtype, "cpu")]
    if not dtypes:
        return
    others = [dtype for dtype in dtypes if not dtype.is_floating_point]
    dtype = rng.choice(others) if others and not plain_types else dtypes[0]
    trained = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = []
    for _, sample in zip(range(_MOST_LOOKED_AT), op.sample_inputs("cpu", dtype, trained)):
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if all(t.layout == torch.strided and t.numel() <= _MOST_ELEMENTS for t in tensors):
            samples.append((rng.random() + 0.5 * all(t.numel() < 2 for t in tensors), sample))
    ordered = [sample for _, sample in sorted(samples, key=lambda pair: pair[0])]
    forms = ["new", "in place" if op.inplace_variant else "new", "new"]
    forms.append("out" if op.supports_out else "new")
    made = 0
    for sample in ordered * len(forms):
        for form in dict.fromkeys([forms[made % len(forms)], "new"]):
            try:
                case = _Case(op, sample, form)
            except Exception:  # plain PyTorch refuses it
                continue
            yield case
            made += 1
            break
        if made == count:
            return


def _outcome(mode, case, seed):
    sizes = random.Random(seed).choice([{"tp": 2}, {"tp": 2}, {"tp": 3}, {"dp": 2, "tp": 2}])
    placed = []
    try:
        found = simulate(sizes, partial(mode, case, seed, placed), compiles=False)
    except Exception as error:
        # A capture words any error as its own, and keeps the real one as the cause.
        is_ours = isinstance(error, CaptureError | UnsupportedError) and "it raises" not in str(
            error
        )
        trace = "".join(traceback.format_exception(error.__cause__ or error, limit=-4))
        return "refused" if is_ours else "crashed", f"{sizes} {placed[:1]} {trace}"
    try:
        for results, gradients in found:
            case.compare(results, gradients)
    except AssertionError as error:
        return "wrong", f"{sizes} {placed[:1]} {error}"
    return "right", ""


def _placements(case, seed, mesh, placed):
    rng = random.Random(seed)
    placed.append([random_placements(rng, mesh, t) for t in case.tensors])
    return placed[-1]


def _dynamic(case, seed, placed, mesh):
    leaves = [
        mw.shard_tensor(tensor.clone(), mesh, placements, requires_grad=trained)
        for tensor, trained, placements in zip(
            case.tensors, case.trained, _placements(case, seed, mesh, placed)
        )
    ]
    results = case(leaves)
    if (loss := case.loss(results)) is not None:
        loss.backward()
    return [whole(r).detach() for r in results], [whole(leaf.grad) for leaf in leaves]


class _Model(nn.Module):
    """The operands are its parameters and buffers, and it leaves the results in further buffers."""

    def __init__(self, case, mesh, placements):
        super().__init__()
        self.run, self.loss = case.__call__, case.loss
        self.marks = [partial(mw.reshard, mesh=mesh, placements=each) for each in placements]
        self.spare = mw.shard_tensor(nn.Parameter(torch.ones((), dtype=torch.float64)), mesh, [])
        for index, (tensor, trained) in enumerate(zip(case.tensors, case.trained)):
            if trained:
                self.register_parameter(f"operand{index}", nn.Parameter(tensor.clone()))
            else:
                self.register_buffer(f"operand{index}", tensor.clone())
        for index, result in enumerate(case.results):
            self.register_buffer(f"result{index}", torch.zeros(result.shape, dtype=result.dtype))

    def forward(self, rows):
        results = self.run(
            [mark(getattr(self, f"operand{i}")) for i, mark in enumerate(self.marks)]
        )
        for index, result in enumerate(results):
            setattr(self, f"result{index}", result.detach().clone())
        loss = self.loss(results)
        return self.spare * rows.sum() + (0 if loss is None else loss)


def _static(case, seed, placed, mesh):
    model, rows = _Model(case, mesh, _placements(case, seed, mesh, placed)), torch.ones(2)
    optimizer, strategy = torch.optim.SGD(model.parameters(), lr=0), mw.Strategy(compile=False)
    run = mw.to_static(model, optimizer=optimizer, strategy=strategy, input_spec=[rows])
    run(rows)
    state, gradients = run.full_state_dict(), run.full_gradients()
    results = [state[f"result{index}"] for index in range(len(case.results))]
    return results, [gradients.get(f"operand{index}") for index in range(len(case.tensors))]
