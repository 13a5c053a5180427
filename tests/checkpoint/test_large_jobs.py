"""What a save and a load cost each rank, and the check of the replicas at a save."""

from collections import Counter

import pytest
import torch
from support.compare import adamw
from support.small import start, vectors

from meshwright.api.state import coalescing
from meshwright.checkpoint.index import read_index
from meshwright.checkpoint.reading import Reader
from meshwright.errors import DriftError
from meshwright.job.simulator import simulate


def saved_tensors(folder):
    reader = Reader(folder)
    return {name: reader.whole(name) for name in reader.types}


def count_chunks(folder):
    return sum(len(entry.chunks) for entry in read_index(folder).tensors.values())


@pytest.mark.parametrize(("sizes", "stage"), [({"dp": 5}, 3), ({"dp": 3, "tp": 2}, 1)])
def test_coalesced_chunks_hold_the_same_tensors(tmp_path, monkeypatch, sizes, stage):
    def script(mesh, folder):
        run = start(mesh, adamw, sharding_stage=stage)
        run(vectors()[0])
        run.save(folder)
        loss = run(vectors()[1])
        run.load(folder)
        assert run(vectors()[1]) == loss

    simulate(sizes, lambda mesh: script(mesh, tmp_path / "slivers"))
    monkeypatch.setattr(coalescing, "FEW_RANKS", 2)
    monkeypatch.setattr(coalescing, "CHUNK_BYTES", 256)
    simulate(sizes, lambda mesh: script(mesh, tmp_path / "coalesced"))
    expected = saved_tensors(tmp_path / "slivers")
    torch.testing.assert_close(saved_tensors(tmp_path / "coalesced"), expected, rtol=0, atol=0)
    chunks = read_index(tmp_path / "coalesced").tensors["optimizer.blocks.0.up.weight.exp_avg"]
    rows = [6, 6] if "tp" in sizes else [2, 10]
    assert sorted(chunk.shape for chunk in chunks.chunks) == [(count, 6) for count in rows]


def test_the_index_does_not_grow_with_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(coalescing, "FEW_RANKS", 2)
    for ranks in (1, 6):
        folder = tmp_path / str(ranks)
        simulate({"dp": ranks}, lambda mesh, at=folder: start(mesh, sharding_stage=3).save(at))
    assert count_chunks(tmp_path / "6") == count_chunks(tmp_path / "1") == 8


def test_a_rank_with_nothing_to_write_makes_no_file(tmp_path):
    simulate({"dp": 3}, lambda mesh: start(mesh).save(tmp_path))
    assert len(list(tmp_path.glob("*.distcp"))) == 1


def test_a_load_reads_each_record_once(tmp_path, monkeypatch):
    reads, read = Counter(), Reader._bytes
    monkeypatch.setattr(Reader, "_bytes", lambda self, r: reads.update([r]) or read(self, r))

    def script(mesh):
        run = start(mesh, adamw)
        run(vectors()[0])
        run.save(tmp_path)
        run.load(tmp_path)

    simulate({"dp": 1}, script)
    assert len(reads) == count_chunks(tmp_path) + 1
    assert set(reads.values()) == {1}


def nudge(tensor):
    """One element up by a bit and the next down, which leaves the sum of the bits as it was."""
    bits = tensor.data.view(-1).view(torch.int32)
    bits[0] += 1
    bits[1] -= 1


def muon_like(model):
    class Whole(torch.optim.SGD):
        def step(self, closure=None):
            return super().step()

    return Whole(model.parameters(), lr=0.1, momentum=0.9)


NAME = "blocks.1.up.weight"


@pytest.mark.filterwarnings("ignore:Whole is not known")
@pytest.mark.parametrize(
    ("sizes", "options", "key", "drifted", "message"),
    [
        ({"dp": 3}, {}, None, {1, 2}, f"^{NAME} on ranks 1, 2 differs from its replica on rank 0"),
        ({"dp": 2, "tp": 2}, {"mode": "dynamic"}, None, {3}, "on rank 3 differs .* on rank 1"),
        ({"pp": 2, "dp": 2}, {}, "exp_avg", {3}, f'"exp_avg" of {NAME} on rank 3 .* on rank 2'),
        ({"dp": 4}, {"sharding_stage": 3, "sharding_degree": 2}, None, {2}, "rank 2 .* on rank 0"),
        ({"tp": 2}, {"make_optimizer": muon_like}, "momentum_buffer", {1}, "rank 1 .* on rank 0"),
    ],
)
def test_a_drift_is_named_and_loses_no_work(tmp_path, sizes, options, key, drifted, message):
    def script(mesh):
        run = start(mesh, **{"make_optimizer": adamw, **options})
        run(vectors()[0])
        run.save(tmp_path / "before")
        handle = run._updater.handles[NAME]
        with run._updater.on_shares():
            if mesh.rank in drifted:
                nudge(handle if key is None else run._updater.optimizer.state[handle][key])
        with pytest.raises(DriftError, match=message):
            run.save(tmp_path / "after")
        run.load(tmp_path / "after")
        run.save(tmp_path / "mended")

    simulate(sizes, script)
    expected = saved_tensors(tmp_path / "before")
    for name in ("after", "mended"):
        torch.testing.assert_close(saved_tensors(tmp_path / name), expected, rtol=0, atol=0)
