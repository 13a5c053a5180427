"""Context parallelism: the sequence stays split through attention."""

from functools import partial

import pytest
import torch
from support.compare import check
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.layout.mesh import Mesh
from meshwright.predict.hardware import named

SLOW = pytest.mark.slow
make_model = partial(tiny_model, use_cache=False)


def attention_calls(run):
    nodes = (node for graph in run._engine.compiled()[1].graphs() for node in graph.nodes)
    return [node.call for node in nodes if node.call.name == "attention"]


@pytest.mark.parametrize("sizes", [{"cp": 4}, {"cp": 2, "tp": 2}])
@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
def test_a_llama_matches_one_device_with_its_causal_work_shared_evenly(sizes):
    records = check(sizes, make_model, [token_batch(2, 64, ragged=True)], look=attention_calls)
    seen = []
    for call, *_ in (record.seen for record in records):
        assert call.inputs[0].numel == 2 * 64 * 64 // 4
        seen.append(sum(sum(range(start + 1, stop + 1)) for start, stop in call.args[-2]))
    assert max(seen) < 1.05 * sum(seen) / len(seen)


def packed():
    positions = torch.tensor([[*range(5), *range(14)], [*range(10), *range(9)]])
    return {**token_batch(2, 19, seed=1), "position_ids": positions}


@pytest.mark.parametrize("mode", ["static", pytest.param("dynamic", marks=SLOW)])
def test_padding_packed_documents_and_lengths_that_do_not_divide(mode):
    batches = [token_batch(2, 19, padded=True), packed(), token_batch(1, 2)]
    for record in check({"cp": 3}, make_model, batches, mode=mode):
        assert all(map(torch.isfinite, map(torch.tensor, record.losses)))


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
def test_compiled_on_real_processes(workers):
    check({"cp": 2}, make_model, [token_batch(2, 8)] * 2, workers, compile=True)


def test_activations_fall_in_proportion():
    with torch.device("meta"):
        model = make_model(num_hidden_layers=8, max_position_embeddings=512)
    strategy = mw.Strategy(compile=False)
    predictor = Predictor.of(
        Specification(model, None, None, None, strategy, trains_all=True), token_batch(1, 512)
    )
    one, two, four = (
        predictor.predict(
            predictor.preview(Mesh.of({"cp": n}), strategy), named("h100")
        ).memory.activations
        for n in (1, 2, 4)
    )
    assert (2 * two, 4 * four) == pytest.approx((one, one), rel=0.1)
