"""Masks as formulas, and attention in the tiles that they leave visible."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_same_run, check, on_mesh, on_one_device
from support.graphs import Applied, check_capture
from support.zoo import VOCABULARY, tiny_model

import meshwright as mw
from meshwright.backends.cpu.backend import CpuBackend
from meshwright.ir import masks

LENGTH = 48
QUERY, KEY = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
DOCUMENTS = torch.tensor([[0] * 20 + [1] * 3 + [2] * 19 + [3, 4, 5, 6, 7, 8], [0] * 9 + [1] * 39])
ENDS = torch.tensor([LENGTH, 17]).view(2, 1, 1, 1)
LOWEST = torch.finfo(torch.float32).min
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name, size in {"_FEW_ROWS": 4, "_FEW_SCORES": 0}.items():
        monkeypatch.setattr(masks, name, size)
    monkeypatch.setattr(masks, "_ELEMENTS_AT_ONCE", 500)
    monkeypatch.setattr(CpuBackend, "masked_rows", 6)


@pytest.fixture
def scores(monkeypatch):
    """How many scores each call of the forward kernel is asked for."""
    found, kernel = [], CpuBackend.attention

    def counting(self, q, k, v, bias, causal, scale):
        found.append(
            len(q) * q.shape[2] * (q.shape[2] + 1) / 2
            if causal
            else q[:, 0, :, 0].numel() * k.shape[2]
        )
        return kernel(self, q, k, v, bias, causal, scale)

    monkeypatch.setattr(CpuBackend, "attention", counting)
    return found


def same_document(documents):
    return documents[:, None, :, None] == documents[:, None, None, :]


# Each is made of (query, key, documents, ends), and leaves at most that share of the scores.
MASKS = {
    "documents": (lambda q, k, d, e: (k <= q) & same_document(d), 0.3),
    "documents both ways": (lambda q, k, d, e: same_document(d), 0.55),
    "window": (lambda q, k, d, e: (k <= q) & (q - k < 5), 0.25),
    "window both ways": (lambda q, k, d, e: (q - k).abs() < 4, 0.25),
    "right padding": (lambda q, k, d, e: (k <= q) & (k < e), 0.45),
    "left padding": (lambda q, k, d, e: (k <= q) & (k >= LENGTH - e), 0.3),
    "padded keys": (lambda q, k, d, e: k < e, 0.7),
    "prefix": (lambda q, k, d, e: (k <= q) | (k < e // 4), 0.6),
    "holes": (lambda q, k, d, e: (k <= q) & (k % 3 != 1), 0.6),
    "first keys and a window": (lambda q, k, d, e: (k <= q) & ((k < 2) | (q - k < 5)), 0.6),
    "a window for each head": (
        lambda q, k, d, e: (k <= q) & (q - k < torch.arange(2, 6).view(4, 1, 1)),
        0.25,
    ),
    "dense": (lambda q, k, d, e: same_document(d).int().flip(0) > 0, 0.55),
    "nothing": (lambda q, k, d, e: k > q + e + LENGTH, 0),
    "minus infinity": (lambda q, k, d, e: torch.where((k <= q) & (k < e), 0, -torch.inf), 0.45),
    "slopes": (lambda q, k, d, e: torch.where(same_document(d), (k - q) / 9, LOWEST), 0.55),
    "rows of the lowest number": (
        lambda q, k, d, e: ((k > q) | (k < LENGTH - e)).float() * LOWEST,
        0.7,
    ),
}


def attending(make_mask):
    def function(q, k, v, *factors):
        return F.scaled_dot_product_attention(q, k, v, make_mask(*factors), enable_gqa=True)

    torch.manual_seed(0)
    tensors = (torch.randn(2, heads, LENGTH, 8) for heads in (4, 2, 2))
    return Applied(function, *tensors, QUERY, KEY, DOCUMENTS, ENDS)


@pytest.mark.parametrize("name", MASKS)
def test_hidden_scores_are_skipped(name, scores):
    make_mask, share = MASKS[name]
    graph = check_capture(attending(make_mask))
    assert sum(scores) <= share * 2 * LENGTH**2
    square = [v for node in graph.nodes for v in node.outputs if v.shape[-2:] == (LENGTH, LENGTH)]
    assert bool(square) == (name == "dense")


@pytest.mark.parametrize(
    ("make_mask", "band"),
    [
        (lambda q, k, d: (k <= q) & same_document(d), (None, 0)),
        (lambda q, k, d: (q >= k) & (k > q - 5), (4, 0)),
        (lambda q, k, d: (q - k < 5) & (k + 1 < q + 4) & (q - k <= 9), (4, 2)),
        (lambda q, k, d: (k >= q).expand(2, 1, -1, -1), (0, None)),
        (lambda q, k, d: (k <= q) | same_document(d), None),
        (lambda q, k, d: ~(k <= q), None),
        (lambda q, k, d: (k <= q).mT, None),
        (lambda q, k, d: k <= q + q, None),
        (lambda q, k, d: k <= q.flip(0), None),
        (lambda q, k, d: k < q, None),
        (lambda q, k, d: (k > q).float() * LOWEST + same_document(d), None),
    ],
)
def test_the_band_holds_every_visible_key(make_mask, band):
    def of_positions(_, __, documents, ends):
        positions = torch.arange(LENGTH)
        return make_mask(positions[:, None], positions, documents)

    graph = check_capture(attending(of_positions))
    assert {n.call.args[-3][1] for n in graph.nodes if "attention" in n.call.name} == {band}


def test_narrower_values_run_fused():
    torch.manual_seed(0)
    tensors = (torch.randn(2, 3, LENGTH, width) for width in (8, 8, 5))
    graph = check_capture(
        Applied(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *tensors)
    )
    assert not any(v.shape[-2:] == (LENGTH, LENGTH) for n in graph.nodes for v in n.outputs)


def packed_batch(lengths):
    generator = torch.Generator().manual_seed(len(lengths[0]))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids = torch.randint(VOCABULARY, positions.shape, generator=generator)
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


PACKED = [packed_batch([(9, 14, 1, 1, 1), (26,)]), packed_batch([(3, 23), (5, 5, 15, 1)])]


def without_cache(model, batch):
    return model(**batch, use_cache=False)


@pytest.mark.parametrize(
    ("architecture", "sizes", "options"),
    [
        ("llama", {"cp": 2}, {}),
        ("mistral", {"pp": 2}, {"micro_batches": 2, "recompute": "full"}),
        pytest.param("llama", {"dp": 2, "tp": 2}, {}, marks=SLOW),
        pytest.param("mistral", {"cp": 2, "tp": 4}, {}, marks=SLOW),
    ],
)
def test_one_program_serves_any_documents(architecture, sizes, options):
    def make():
        return tiny_model(architecture, sliding_window=7)

    def captures(run):
        return run._engine.captures

    records = check(sizes, make, PACKED, forward_fn=without_cache, look=captures, **options)
    assert {record.seen for record in records} == {1}


def test_packed_documents_cost_what_they_do_alone(scores):
    batch = packed_batch([(9, 14, 7), (30,)])
    on_mesh(mw.init_mesh(dp=1), tiny_model, [batch], forward_fn=without_cache)
    assert sum(scores) == 2 * sum(n * (n + 1) / 2 for n in (9, 14, 7, 30))


@SLOW
def test_compiled_tiles_on_real_processes(workers):
    data = [packed_batch([(40, 100, 5, 1, 1), (147,)]), packed_batch([(70, 77), (1, 140, 6)])]

    def script():
        return on_mesh(mw.init_mesh(dp=2), tiny_model, data, forward_fn=without_cache, compile=True)

    expected = on_one_device(tiny_model, data, forward_fn=without_cache)
    assert_same_run(workers(2).run(script), expected)
