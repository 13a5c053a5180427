"""Masks as formulas, and attention in the tiles that they leave visible."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_same_run, check, on_mesh, on_one_device
from support.graphs import Applied, check_capture
from support.masks import (
    DOCUMENTS,
    ENDS,
    KEY,
    LENGTH,
    LOWEST,
    MASKS,
    NO_INTERVALS,
    PACKED,
    QUERY,
    packed_batch,
    same_document,
    without_cache,
)
from support.zoo import tiny_model

import meshwright as mw
from meshwright.api.preview import preview
from meshwright.backends.cpu.backend import CpuBackend
from meshwright.ir import masks
from meshwright.layout.mesh import Mesh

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


@pytest.mark.parametrize("name", MASKS)
def test_spans_are_found_by_search_where_each_query_sees_an_interval(name, monkeypatch):
    def noting(factors, formula):
        found.append((search(factors, formula), masks.evaluated(formula, factors)))
        return found[-1][0]

    found, search = [], masks.spans_by_search
    monkeypatch.setattr(masks, "spans_by_search", noting)
    check_capture(attending(MASKS[name][0]))
    spans, mask = found[-1]
    assert masks.are_known(spans) == (name not in NO_INTERVALS)
    assert name in NO_INTERVALS or torch.equal(
        (spans[..., :1] <= KEY) & (spans[..., 1:2] > KEY), mask
    )


def test_the_search_is_right_or_gives_up_for_any_formula():
    def drawn(depth):
        """Adds the steps of a test, and gives its number."""
        if depth:
            args = [drawn(depth - 1) for _ in range(2 - (rng.random() < 0.2))]
            name = rng.choice(["and", "and", "or"]) if len(args) == 2 else "not"
            steps.append((f"aten.logical_{name}.default", args, {}))
        elif rng.random() < 0.2:
            return [rng.choice([4, 5])]
        else:
            args, form = rng.sample([[rng.choice([0, 1])], [rng.choice([2, 3])]], 2), "Tensor"
            if rng.random() < 0.3:
                steps.append((f"aten.{rng.choice(['add', 'sub'])}.Tensor", args, {}))
                steps.extend([("aten.abs.default", [[5 + len(steps)]], {})] * rng.randrange(2))
                args, form = [[5 + len(steps)], rng.randrange(-1, 4)], "Scalar"
            steps.append(
                (f"aten.{rng.choice(['le', 'lt', 'ge', 'gt', 'eq', 'ne'])}.{form}", args, {})
            )
        return [5 + len(steps)]

    rng, known, at = random.Random(0), 0, torch.arange(6)
    torch.manual_seed(0)
    for _ in range(600):
        steps, documents = [], (torch.rand(2, 1, 1, 6) < 0.3).cumsum(3)
        positions = at - ((documents.diff(prepend=documents[..., :1]) > 0) * at).cummax(3).values
        kept = (at >= torch.randint(3, (2, 1, 1, 1))) & (at < torch.randint(7, (2, 1, 1, 1)))
        factors = [documents, positions, documents.mT, positions.mT, kept, kept.mT]
        drawn(rng.randrange(1, 3))
        spans = masks.spans_by_search(factors, formula := masks.formula_of(steps))
        if masks.are_known(spans):
            known += 1
            mask = masks.evaluated(formula, factors).expand(2, 1, 6, 6)
            assert torch.equal((spans[..., :1] <= at) & (at < spans[..., 1:2]), mask), formula
    assert known > 120


def test_a_causal_mask_of_a_million_tokens_is_never_made():
    def function(q):
        at = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, q, q, at <= at[:, None]).sum()

    model = torch.nn.Linear(1, 2)
    batch = torch.zeros(1, 1, 1 << 20, 1)
    found = preview(model, batch, Mesh.of({"dp": 1}), forward_fn=lambda m, x: function(m(x)))
    calls = [node.call for graph in found.programs[0].graphs() for node in graph.nodes]
    assert {call.args[-3:-1] for call in calls if "attention" in call.name} == {(None, True)}


def test_narrower_values_run_fused():
    torch.manual_seed(0)
    tensors = (torch.randn(2, 3, LENGTH, width) for width in (8, 8, 5))
    graph = check_capture(
        Applied(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *tensors)
    )
    assert not any(v.shape[-2:] == (LENGTH, LENGTH) for n in graph.nodes for v in n.outputs)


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
