"""Unmodified transformers models, with no marks, in static mode."""

from collections import Counter

import pytest
import torch
from support.compare import check
from support.zoo import ARCHITECTURES, VOCABULARY, tiny_model, token_batch

from meshwright.api.preview import preview
from meshwright.layout.mesh import Mesh
from meshwright.program.program import Compute
from meshwright.program.traffic import Traffic
from meshwright.strategy import Strategy


def local_nodes(program):
    computes = (step.instruction for step in program.steps if isinstance(step.instruction, Compute))
    return [node for compute in computes for node in compute.graph.nodes]


def matrix_work(program):
    """Multiply-adds in products and in attention."""
    total = 0
    for call in (node.call for node in local_nodes(program)):
        if call.name in ("mm", "bmm"):
            total += call.outputs[0].numel * call.inputs[0].shape[-1]
        elif call.name.startswith("attention"):
            total += 2 * call.inputs[0].numel * call.inputs[2].shape[2]
    return total


def program_of(model, batch, sizes, **strategy):
    return preview(model, batch, Mesh.of(sizes), strategy=Strategy(**strategy)).programs[0]


@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
@pytest.mark.parametrize(
    "architecture",
    [pytest.param(a, marks=[pytest.mark.slow] * (i % 2)) for i, a in enumerate(ARCHITECTURES)],
)
def test_matches_one_device_with_a_quarter_of_the_work_on_each_rank(architecture):
    batches = [token_batch(), token_batch(seed=1, padded=True)]
    records = check(
        {"dp": 2, "tp": 2},
        lambda: tiny_model(architecture),
        batches,
        look=lambda run: run._engine.compiled()[1],
    )
    whole = matrix_work(program_of(tiny_model(architecture), batches[1], {"dp": 1}))
    for record in records:
        assert 0.23 < matrix_work(record.seen) / whole < 0.27
        shapes = {value.shape for node in local_nodes(record.seen) for value in node.outputs}
        assert not [shape for shape in shapes if VOCABULARY in shape and len(shape) > 1]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi3"])
def test_a_block_has_megatrons_traffic(architecture):
    def traffic(layers):
        model = tiny_model(architecture, num_hidden_layers=layers)
        exchanges = Traffic.of(program_of(model, token_batch(), {"tp": 2}))
        return Counter((e.kind, e.phase, e.bytes) for e in exchanges)

    activation = 4 * 12 * 64 * 4
    expected = {("all_reduce", phase, activation): 2 for phase in ("forward", "backward")}
    assert traffic(3) - traffic(2) == expected


def test_sequence_parallelism_sends_no_more_than_megatron():
    def traffic(layers):
        model = tiny_model(num_hidden_layers=layers)
        exchanges = Traffic.of(program_of(model, token_batch(), {"tp": 2}, sequence_parallel=True))
        return Counter((e.kind, e.bytes) for e in exchanges if e.phase != "gradients")

    half = 4 * 12 * 64 * 4 // 2
    assert traffic(3) - traffic(2) == {("all_gather", half): 4, ("reduce_scatter", half): 4}


@pytest.mark.parametrize("mask", [False, True], ids=["no mask", "a mask of ones"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_an_unpadded_llama_holds_no_square_tensor_and_repeats_no_head(mask, use_cache):
    batch = token_batch(length=23)
    if mask:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])

    def look(run):
        return local_nodes(run._engine.compiled()[1])

    nodes = check({"tp": 2}, lambda: tiny_model(use_cache=use_cache), [batch], look=look)[0].seen
    assert not [value for node in nodes for value in node.outputs if value.shape.count(23) > 1]
    attention = [node.call for node in nodes if node.call.name == "attention"]
    assert [(call.args[-2], call.inputs[1].shape[1]) for call in attention] == [(True, 1)] * 2


@pytest.mark.parametrize(
    ("ranks", "heads", "kv_heads"), [(4, 8, 2), (2, 9, 3), (3, 4, 4), (4, 2, 1)]
)
def test_heads_that_do_not_divide(ranks, heads, kv_heads):
    changes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    changes |= {"hidden_size": heads * 8, "head_dim": 8}
    check({"tp": ranks}, lambda: tiny_model(**changes), [token_batch()])


def test_a_sliding_window_and_packed_documents_keep_their_masks():
    positions = torch.tensor(
        [[*range(5), *range(7)], [*range(12)], [*range(4)] * 3, [*range(6)] * 2]
    )
    batches = [token_batch(), {**token_batch(seed=1), "position_ids": positions}]

    def make_model():
        return tiny_model("mistral", sliding_window=5, use_cache=False)

    check({"pp": 2, "dp": 2}, make_model, batches, micro_batches=2)


def test_equal_blocks_share_their_graphs():
    def graphs(layers):
        return program_of(
            tiny_model(num_hidden_layers=layers), token_batch(), {"dp": 2, "tp": 2}
        ).graphs()

    assert len(graphs(6)) == len(graphs(3))


@pytest.mark.slow
def test_compiled_on_real_processes(workers):
    def look(run):
        return run._engine.compiler.compilations, len(run._engine.compiled()[1].graphs())

    batches = [token_batch(8, 32, seed, ragged=True) for seed in range(3)]

    def make_model():
        return tiny_model(num_hidden_layers=4, tie_word_embeddings=True)

    for record in check({"tp": 2}, make_model, batches, workers, compile=True, look=look):
        compilations, graphs = record.seen
        assert 0 < compilations <= graphs
