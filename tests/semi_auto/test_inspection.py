import inspect
from dataclasses import astuple

import torch
from torch import nn

import meshwright as mw
from meshwright import Partial, SegmentedShard, Shard
from meshwright.job.simulator import simulate

PICTURE = """\
[5, 8] float32 (dp: shard(0), tp: shard(1, segments 4+2+2))
       tp=0                         tp=1
     +----------------------------+----------------------------+
dp=0 | rank 0: [0:3, 0:2 4:5 6:7] | rank 1: [0:3, 2:4 5:6 7:8] |
     +----------------------------+----------------------------+
dp=1 | rank 2: [3:5, 0:2 4:5 6:7] | rank 3: [3:5, 2:4 5:6 7:8] |
     +----------------------------+----------------------------+"""


def test_the_picture_shows_what_each_rank_holds():
    def script(mesh):
        fused = mw.shard_tensor(torch.ones(5, 8), mesh, [Shard(0), SegmentedShard(1, [4, 2, 2])])
        row = mw.draw_layout(mw.shard_tensor(torch.ones(1, 2), mesh, [Shard(0), Partial()]))
        assert "rank 1: a term of [:, :]" in row and "rank 2: nothing" in row
        return mw.draw_layout(fused)

    assert simulate({"dp": 2, "tp": 2}, script) == [PICTURE] * 4


class Gathering(nn.Module):
    def forward(self, x):
        self.line = inspect.currentframe().f_lineno + 1
        return mw.reshard(x, x.process_mesh, [Shard(1)])


def test_each_collective_names_its_bytes_module_and_line():
    def script(mesh):
        model = nn.Sequential(nn.Identity(), Gathering())
        x = mw.shard_tensor(torch.ones(4, 6), mesh, [Shard(0)], requires_grad=True)
        with mw.record_collectives(mesh) as traffic:
            model(x).exp().backward(torch.ones(4, 6))
        x.sum()
        source = f"test_inspection.py:{model[1].line}"
        assert [astuple(exchange) for exchange in traffic] == [
            ("all_to_all", "tp", 24, phase, "1", source) for phase in ("forward", "backward")
        ]
        return str(traffic)

    assert "2 collectives" in simulate({"tp": 2}, script)[0]
