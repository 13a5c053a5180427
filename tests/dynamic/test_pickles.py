"""Distributed tensors that a release pickled name classes, which must stay where they are."""

from pathlib import Path

import torch

import meshwright as mw
from meshwright.dynamic.tensors import _unpickle
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Pending, Replicated, Split

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "tensor-v1"
NAMED = [_unpickle, Mesh, Layout, Pending, Replicated, Split, mw.SegmentedShard]


def load_and_gather():
    mesh = mw.init_mesh(tp=2)
    with torch.serialization.safe_globals(NAMED):
        saved = torch.load(VERSION_1 / f"rank-{mesh.rank}.pt", weights_only=True)
    assert saved.pop("placement") == mw.SegmentedShard(0, [4, 2])
    assert isinstance(saved["rows"], torch.nn.Parameter) and saved["rows"].requires_grad
    return {name: (t.placements[0], (2 * t).full_tensor().detach()) for name, t in saved.items()}


def test_tensors_pickled_by_the_first_release_load_and_compute(workers):
    for found in workers(2).run(load_and_gather):
        assert {name: placement for name, (placement, _) in found.items()} == {
            "rows": mw.Shard(0),
            "segments": mw.SegmentedShard(0, [(4, 2), (2, 1)]),
            "whole": mw.Replicate(),
            "terms": mw.Partial(),
        }
        for _, doubled in found.values():
            assert torch.equal(doubled, 2 * torch.arange(24.0).view(6, 4))
