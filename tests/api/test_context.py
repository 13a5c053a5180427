"""Context parallelism: the sequence stays split through attention."""

import gc
import math
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from support.compare import check, sgd
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.meter import Meter
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.errors import ShardingError
from meshwright.layout.mesh import Mesh
from meshwright.predict.hardware import named
from meshwright.program.program import Compute, Start, Wait

SLOW, H100 = pytest.mark.slow, named("h100")
make_model = partial(tiny_model, use_cache=False)


BOTH = pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])


def program_of(run):
    return run._engine.compiled()[1]


def scores(program):
    """Those that one rank's forward pass asks its kernels for."""
    calls = (n.call for each in program.computes() for n in each.graph.nodes)
    return sum(
        math.prod(c.inputs[0].shape[:3]) * (c.inputs[1].shape[2] + c.args[-2]) / (1 + c.args[-2])
        for c in calls
        if c.name == "attention"
    )


def kinds(program):
    """Of the exchanges in the layers."""
    found = (e for e in program.exchanges() if e.axis == "cp" and "layers" in e.origin.module)
    return {exchange.collective.kind for exchange in found if isinstance(exchange, Start)}


@pytest.mark.parametrize(
    ("sizes", "exchange", "expected"),
    [
        ({"cp": 4}, "auto", {"all_gather", "reduce_scatter"}),
        pytest.param({"cp": 2, "tp": 2}, "auto", {"all_gather", "reduce_scatter"}, marks=SLOW),
        ({"cp": 2}, "all_to_all", {"all_to_all"}),
    ],
)
@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
def test_a_llama_matches_one_device_with_its_causal_work_shared_evenly(sizes, exchange, expected):
    batches = [token_batch(2, 64, ragged=True)]
    records = check(sizes, make_model, batches, look=program_of, context_exchange=exchange)
    seen = [scores(record.seen) for record in records]
    assert sum(seen) == 2 * 2 * 4 * 64 * 65 / 2
    assert max(seen) < 1.05 * sum(seen) / len(seen)
    assert kinds(records[0].seen) == expected


def packed():
    positions = torch.tensor([[*range(5), *range(14)], [*range(10), *range(9)]])
    return {**token_batch(2, 19, seed=1), "position_ids": positions}


def padded_on_the_left():
    return {name: tensor.flip(1) for name, tensor in token_batch(2, 19, 2, padded=True).items()}


@pytest.mark.parametrize("mode", ["static", pytest.param("dynamic", marks=SLOW)])
def test_padding_packed_documents_and_lengths_that_do_not_divide(mode):
    batches = [token_batch(2, 19, padded=True), padded_on_the_left(), packed(), token_batch(1, 2)]
    for record in check({"cp": 3}, make_model, batches, mode=mode):
        assert all(map(torch.isfinite, map(torch.tensor, record.losses)))


@SLOW
@BOTH
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"cp": 2}, {"recompute": "selective"}),
        ({"cp": 2, "tp": 2}, {"sequence_parallel": True, "recompute": "full"}),
        ({"pp": 2, "cp": 2}, {"micro_batches": 2, "schedule": "zero_bubble"}),
        ({"dp": 3, "cp": 2}, {"sharding_stage": 2}),
    ],
)
def test_windows_with_any_batch_and_the_other_strategies(sizes, options, exchange):
    model = partial(make_model, "mistral", sliding_window=6, num_key_value_heads=4)
    batches = [token_batch(2, 19, padded=True), padded_on_the_left(), packed(), token_batch(2, 45)]
    check(sizes, model, batches, context_exchange=exchange, **options)


@SLOW
@pytest.mark.parametrize("sizes", [{"cp": 2, "tp": 2}, {"cp": 9}])
def test_one_key_and_value_head_is_enough(sizes):
    model = partial(make_model, num_key_value_heads=1, num_hidden_layers=1)
    check(sizes, model, [token_batch(1, 41)])


class Biased(nn.Module):
    """Its first queries see nothing but keys with the lowest number."""

    def __init__(self, heads):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.heads = nn.Linear(4, 3 * heads * 8, bias=False), heads

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, 8)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.shape[1])
        is_seen = (at <= at[:, None]) & (at > 2)
        bias = torch.where(is_seen, (at - at[:, None]) / 9, torch.finfo(x.dtype).min)
        return F.scaled_dot_product_attention(q, k, v, bias).square().mean()


@pytest.mark.parametrize("heads", [1, 2])
def test_a_mask_of_floats(heads):
    x = torch.randn(2, 12, 4, generator=torch.Generator().manual_seed(0))
    check({"cp": 2}, partial(Biased, heads), [(x,)])


def test_heads_that_do_not_divide_are_refused_for_the_all_to_all():
    with pytest.raises(ShardingError, match=r"cannot evenly divide the 2 key .* \"all_gather\""):
        predicted({"cp": 4}, 64, context_exchange="all_to_all")


def test_the_next_block_travels_while_one_is_attended_to():
    (program,) = previewed({"cp": 2}, 64, context_exchange="all_gather")[1].programs
    under_way, seen = set(), []
    for _, instruction, _ in program.steps:
        if isinstance(instruction, Start) and "layers" in instruction.origin.module:
            under_way.update(instruction.writes)
        elif isinstance(instruction, Wait):
            under_way.difference_update(instruction.reads)
        elif isinstance(instruction, Compute):
            names = {node.call.name for node in instruction.graph.nodes}
            seen += [len(under_way)] * bool(names & {"attention", "attention_backward"})
    assert seen == [1, 1, 1, 0] * 2 + [1, 2, 2, 1] * 2


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_ranks_with_no_counted_label_take_part(mode):
    batch = token_batch(2, 32)
    batch["labels"][:, 3:] = -100
    check({"cp": 4}, partial(make_model, num_hidden_layers=1), [batch], mode=mode)


@SLOW
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"pp": 2, "dp": 2, "cp": 2}, {"micro_batches": 2, "sharding_stage": 3}),
        ({"cp": 2, "tp": 2}, {"sequence_parallel": True, "recompute": "selective"}),
        ({"cp": 2}, {"recompute": "full"}),
    ],
)
def test_it_combines_with_the_other_strategies(sizes, options):
    check(sizes, make_model, [token_batch(4, 40, ragged=True)], **options)


@SLOW
def test_a_dit_splits_its_patches():
    check({"cp": 2}, tiny_dit, [latent_batch()], **DIFFUSION)


@SLOW
@BOTH
def test_compiled_on_real_processes(workers, exchange):
    batches = [token_batch(2, 8), packed()]
    check({"cp": 2}, make_model, batches, workers, compile=True, context_exchange=exchange)


def previewed(sizes, length, model=(), hardware=H100, **options):
    with torch.device("meta"):
        model = make_model(max_position_embeddings=length, **dict(model))
    strategy = mw.Strategy(**{"compile": False, **options})
    spec = Specification(model, None, None, None, strategy, trains_all=True)
    predictor = Predictor.of(spec, token_batch(1, length))
    return predictor, predictor.preview(Mesh.of(sizes), strategy, hardware=hardware)


def predicted(sizes, length, model=(), hardware=H100, **options):
    predictor, preview = previewed(sizes, length, model, hardware, **options)
    return predictor.predict(preview, hardware)


def test_activations_fall_in_proportion():
    deep = {"num_hidden_layers": 8}
    one, two, four = (predicted({"cp": n}, 512, deep).memory.activations for n in (1, 2, 4))
    assert (2 * two, 4 * four) == pytest.approx((one, one), rel=0.1)


def mostly_keys(heads):
    """With full recomputation, one layer's whole keys and values would fill much of the memory."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 256 // heads}
    return sizes | {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.parametrize(
    ("heads", "exchange"),
    [(1, "auto"), *(pytest.param(16, e, marks=SLOW) for e in ("all_gather", "all_to_all"))],
)
def test_doubling_the_length_and_the_ranks_adds_no_predicted_memory(heads, exchange):
    options = {"recompute": "full", "context_exchange": exchange}
    peaks = [
        predicted({"cp": n}, 1024 * n, mostly_keys(heads), **options).memory.activations
        for n in (2, 4, 8)
    ]
    assert max(after / before for before, after in pairwise(peaks)) < 1.1, peaks


@SLOW
@pytest.mark.parametrize(
    ("heads", "exchange", "documents"),
    [(1, "auto", False), (1, "auto", True), (4, "all_to_all", False), (4, "all_to_all", True)],
)
def test_doubling_the_length_and_the_ranks_adds_no_live_bytes(workers, heads, exchange, documents):
    def peak(ranks):
        batch, options = token_batch(1, 512 * ranks), {"context_exchange": exchange}
        batch |= {"position_ids": torch.arange(512 * ranks)[None] % 300} if documents else {}
        model = make_model(**mostly_keys(heads))
        strategy = mw.Strategy(compile=False, recompute="full", **options)
        run = mw.distribute(model, sgd(model), batch, mw.init_mesh(cp=ranks), strategy=strategy)
        run(batch)
        with Meter(t for t in gc.get_objects() if type(t) is torch.Tensor) as meter:
            run(batch)
        return meter.peak

    two, four = (max(workers(n).run(partial(peak, n))) for n in (2, 4))
    assert four < 1.1 * two


@SLOW
@pytest.mark.parametrize(
    ("length", "link", "faster"), [(8192, 450, "all_to_all"), (16384, 20, "all_gather")]
)
def test_the_exchange_that_is_predicted_faster_is_taken(length, link, faster):
    model = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    hardware = H100.model_copy(update={"inside_host_gb_per_second": link})
    seconds = {
        exchange: predicted(
            {"cp": 4}, length, model, hardware, precision="bf16", context_exchange=exchange
        ).step_seconds
        for exchange in ("auto", "all_gather", "all_to_all")
    }
    assert seconds["auto"] == seconds[faster] == min(seconds.values()) < max(seconds.values())
