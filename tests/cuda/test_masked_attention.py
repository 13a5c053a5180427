"""Masks on CUDA: the host finds their spans, and flash attention takes them as sequences."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import check, distance, on_mesh, on_one_device
from support.cuda import COMPILED, attention_kernels
from support.masks import DOCUMENTS, ENDS, KEY, LENGTH, MASKS, NO_INTERVALS, PACKED, QUERY
from support.zoo import tiny_gpt_oss, tiny_model, token_batch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import meshwright as mw
from meshwright.backends.cuda.backend import CudaBackend
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.cuda
SLOW = pytest.mark.slow
MISTRAL = partial(tiny_model, "mistral", num_hidden_layers=1, sliding_window=7, use_cache=False)
PADDED = token_batch(2, 26, padded=True)
BATCHES = [*PACKED, PADDED, {name: tensor.flip(1) for name, tensor in PADDED.items()}]


@pytest.fixture
def calls(monkeypatch):
    """Those of the forward kernel for variable lengths."""
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or a later one")
    found, kernel = [], CudaBackend.varlen_attention

    def noting(self, *args):
        found.append(args[3])
        return kernel(self, *args)

    monkeypatch.setattr(CudaBackend, "varlen_attention", noting)
    return found


class Masked(nn.Module):
    """Its weights are the queries, keys and values themselves, and exact in bf16."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.make_mask = MASKS[name][0]
        shapes = ((2, heads, LENGTH, 32) for heads in (4, 2, 2))
        self.qkv = nn.ParameterList(torch.randn(shape).bfloat16().float() for shape in shapes)

    def forward(self, target, documents, ends):
        mask = self.make_mask(QUERY, KEY, documents, ends)
        out = F.scaled_dot_product_attention(*self.qkv, mask, enable_gqa=True)
        return (out.float() - target).square().sum()


def errors(make_model, batches, sizes, **options):
    """Of each gradient in bf16, relative to that of one CPU in fp32."""
    frozen = {"make_optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0)}
    script = partial(on_mesh, make_model=make_model, batches=batches, **frozen, **options)
    found = simulate(sizes, partial(script, precision="bf16"), device="cuda")[0].gradients
    exact = on_one_device(make_model, batches, **frozen).gradients
    return torch.tensor(
        [
            [distance(own[name], right) / max(right.norm(), 1e-9) for name, right in step.items()]
            for own, step in zip(found, exact)
        ]
    )


def masked_batch():
    target = torch.randn(2, 4, LENGTH, 32, generator=torch.Generator().manual_seed(1))
    return target, DOCUMENTS, ENDS


@pytest.mark.parametrize("name", list(MASKS)[:-3])
def test_each_mask_is_exact_to_bf16(name, calls):
    assert errors(partial(Masked, name), [masked_batch()], {"dp": 1}).max() < 2**-7
    has_none = name in (*NO_INTERVALS, "a window for each head", "nothing")
    assert len(calls) in ([0] if has_none else [1, 2])


@pytest.mark.parametrize("name", ["documents", "window"])
def test_documents_and_windows_are_one_call_with_no_copies(name, calls):
    errors(partial(Masked, name), [masked_batch()], {"dp": 1})
    (call,) = calls
    lengths = [20, 3, 19, 1, 1, 1, 1, 1, 1, 9, 39] if name == "documents" else [LENGTH] * 2
    assert call.query_edges.diff().tolist() == call.key_edges.diff().tolist() == lengths
    assert (call.queries, call.keys, call.window) == (None, None, 5 if name == "window" else None)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 1}, {"compile": COMPILED}),
        ({"cp": 2}, {"context_exchange": "all_gather"}),
        pytest.param({"cp": 2, "dp": 2}, {"context_exchange": "all_to_all"}, marks=SLOW),
        pytest.param({"pp": 2, "tp": 2}, {"micro_batches": 2, "recompute": "full"}, marks=SLOW),
    ],
)
def test_a_model_is_as_close_as_with_a_dense_mask(sizes, options, calls, monkeypatch):
    batches = BATCHES[1:3] if "cp" in sizes else BATCHES
    in_sequences = errors(MISTRAL, batches, sizes, **options)
    assert calls
    monkeypatch.setattr(CudaBackend, "takes_varlen", lambda *_: False)
    dense = errors(MISTRAL, batches, sizes, **options)
    assert (in_sequences.mean(1) <= 1.25 * dense.mean(1)).all()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2}, {"micro_batches": 2}),
        pytest.param({"cp": 3}, {}, marks=SLOW),
        pytest.param(
            {"pp": 2, "cp": 2}, {"micro_batches": 2, "schedule": "zero_bubble"}, marks=SLOW
        ),
    ],
)
def test_in_fp32_the_spans_choose_tiles(sizes, options, monkeypatch):
    monkeypatch.setattr(CudaBackend, "masked_rows", 2)
    monkeypatch.setattr("meshwright.ir.masks._FEW_SCORES", 0)
    monkeypatch.setattr("meshwright.ir.masks._FEW_ROWS", 2)
    packed = {name: torch.cat([batch[name] for batch in PACKED]) for name in PACKED[0]}
    batches = [packed, token_batch(3, 26, padded=True)]
    check(sizes, MISTRAL, batches, device="cuda", **options)


def test_sinks_and_their_windows_run_as_sequences(calls):
    found = errors(partial(tiny_gpt_oss, num_experts_per_tok=2), BATCHES[2:3], {"dp": 1})
    assert {7, None} <= {call.window for call in calls}
    assert found.max() < 2**-3 and found.mean() < 2**-5


def loss_after(prepare, mesh):
    model = MISTRAL()
    optimizer, strategy = (
        torch.optim.SGD(model.parameters()),
        mw.Strategy(precision="bf16", compile=False),
    )
    run = mw.distribute(model, optimizer, PACKED[0], mesh, strategy=strategy)
    return run(prepare(PACKED[0], run, mesh)).item()


def test_a_rank_that_has_only_its_own_rows_finds_their_spans(calls):
    def own_row(batch, run, mesh):
        return run.shard_batch({name: x[[mesh.transport.rank]] for name, x in batch.items()})

    losses = simulate({"dp": 2}, partial(loss_after, own_row), device="cuda")
    assert {tuple(c.query_edges.diff().tolist()) for c in calls} == {(9, 14, 1, 1, 1), (26,)}
    assert losses == pytest.approx([MISTRAL()(**PACKED[0]).loss.item()] * 2, rel=2**-8)


@pytest.mark.parametrize("cause", ["the batch is on the device", "flash attention is off"])
def test_the_mask_is_made_where_sequences_cannot_be(cause, calls):
    def prepare(batch, *_):
        return {name: x.cuda() if "device" in cause else x for name, x in batch.items()}

    def script(mesh):
        with attention_kernels() as used:
            loss = loss_after(prepare, mesh)
        return loss, used

    allowed = [SDPBackend.EFFICIENT_ATTENTION, *[SDPBackend.FLASH_ATTENTION] * ("device" in cause)]
    with sdpa_kernel(allowed):
        ((loss, used),) = simulate({"dp": 1}, script, device="cuda")
    assert (calls, used) == ([], {"efficient"})
    assert loss == pytest.approx(MISTRAL()(**PACKED[0]).loss.item(), rel=2**-8)
