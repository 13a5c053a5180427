"""Chunks of logits and tiles of attention on CUDA, whose host cannot wait to choose them."""

from functools import partial

import pytest
import torch
from support.compare import check, distance, on_mesh, on_one_device
from support.cuda import COMPILED
from support.zoo import tiny_model, token_batch

from meshwright.backends.cuda.backend import CudaBackend
from meshwright.job.simulator import simulate
from meshwright.program.program import ComputeInTiles

pytestmark = pytest.mark.cuda
LENGTH, WINDOW, TILE = 32, 5, 8
MISTRAL = partial(
    tiny_model, "mistral", num_hidden_layers=1, vocab_size=1030, sliding_window=WINDOW
)
BATCHES = [token_batch(2, LENGTH, seed, padded=True) for seed in range(2)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(CudaBackend, "masked_rows", TILE)
    monkeypatch.setattr(CudaBackend, "chunk_rows", 24)


def chunks(run):
    computes = run._engine.compiled()[1].computes()
    return {compute.rows for compute in computes if isinstance(compute, ComputeInTiles)}


@pytest.mark.parametrize(
    ("sizes", "rows"), [({"dp": 1}, {20, 22}), ({"tp": 2}, {20, 22}), ({"cp": 2}, {16})]
)
def test_the_run_is_that_of_one_device(sizes, rows):
    compile = COMPILED and sizes == {"dp": 1}
    records = check(sizes, MISTRAL, BATCHES, device="cuda", look=chunks, compile=compile)
    assert records[0].seen == rows


def test_with_no_batch_on_the_host_attention_still_reads_only_the_keys_near_its_window(monkeypatch):
    def noting(self, q, k, *rest):
        tiles.append((q.shape[2], k.shape[2]))
        return kernel(self, q, k, *rest)

    tiles, kernel = [], CudaBackend.attention
    monkeypatch.setattr(CudaBackend, "attention", noting)
    batch = {name: tensor.cuda() for name, tensor in BATCHES[0].items()}
    simulate({"dp": 1}, lambda mesh: on_mesh(mesh, MISTRAL, [batch]), device="cuda")
    assert tiles == [(TILE, TILE)] + [(TILE, TILE + WINDOW - 1)] * 3


def test_bf16_gradients_are_as_close_as_with_no_chunks_or_tiles(monkeypatch):
    def errors():
        script = partial(on_mesh, make_model=MISTRAL, batches=BATCHES[:1], precision="bf16")
        (found,) = simulate({"dp": 1}, script, device="cuda")
        return torch.tensor([distance(found.gradients[0][name], exact[name]) for name in exact])

    exact = on_one_device(MISTRAL, BATCHES[:1]).gradients[0]
    in_pieces = errors()
    monkeypatch.undo()
    assert (in_pieces <= 1.5 * errors()).all()
