"""Our autocast against plain CUDA autocast, operation by operation."""

import pytest
import torch
from support.autocast_cases import CASES, LOW, Cases, operands, results_on

from meshwright import _torch
from meshwright.backends import autocast
from meshwright.job.simulator import simulate

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")]
TYPES = pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@TYPES
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_types_and_values_are_those_of_plain_autocast(mode, device, low):
    with torch.no_grad(), torch.autocast("cuda", low):
        expected = Cases()(*operands(low, "cuda"))
    listed = {name: low if kind == LOW else torch.float32 for name, (kind, _) in CASES.items()}
    assert {name: result.dtype for name, result in expected.items()} == listed
    found = simulate({"dp": 1}, lambda mesh: results_on(mesh, low, mode), device=device)[0]
    assert {name: result.dtype for name, result in found.items()} == listed
    for name, result in expected.items():
        tolerance = 2 * torch.finfo(low).eps if result.dtype == low else 1e-5
        torch.testing.assert_close(
            found[name].cpu(), result.cpu(), rtol=tolerance, atol=1e-6, msg=name
        )


def blank_arguments(op, device, types):
    tensors = iter(types * 8)

    def blank(kind):
        if kind == "Tensor":
            return torch.ones(2, 2, dtype=next(tensors), device=device)
        if kind.startswith("Optional"):
            return None
        if kind.startswith("List"):
            return [] if "Optional" in kind else [blank(kind[5:-1])]
        return {"bool": False, "str": "fro", "float": 1.0}.get(kind, 1)

    return [blank(str(a.real_type)) for a in op._schema.arguments if not a.has_default_value()]


class _Reached(Exception):
    pass


def _stop(*args, **kwargs):
    """With the types that an operation is asked to compute in, or else those of its tensors."""
    leaves = _torch.tree_leaves((args, kwargs))
    asked = [item for item in leaves if isinstance(item, torch.dtype)]
    raise _Reached(asked or [item.dtype for item in leaves if isinstance(item, torch.Tensor)])


@TYPES
def test_every_listed_operation_is_cast_as_the_dispatcher_casts_it(low):
    """A kernel under an unused key, next below autocast, sees what each table hands on."""
    key, aten = "AutogradNestedTensor", torch.ops.aten
    special = ("binary_cross_entropy", "_cudnn_rnn", "miopen_rnn")  # refused, or with own kernels
    listed = [
        op for op in _torch.autocast_operations("cuda") if op.overloadpacket.__name__ not in special
    ]
    with_a_type = [
        getattr(aten.norm, name) for name in aten.norm.overloads() if name.endswith("dtype")
    ]

    def handed_on(op, device, types):
        arguments = blank_arguments(op, device, types)
        below = torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(key))
        with pytest.raises(_Reached) as reached:  # noqa: SIM117 - the guard must end first
            with autocast.casting_as_cuda(device), torch.autocast(device, low), below:
                op(*arguments)
        return reached.value.args[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in (*listed, *with_a_type):
            library.impl(op, _stop, key)
        for types in [low], [torch.float32], [low, torch.float32], [torch.float64]:
            for op in listed:
                assert handed_on(op, "cpu", types) == handed_on(op, "cuda", types), (op, types)
