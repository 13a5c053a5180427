import contextlib
import copy
import io
import random
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support.eager import (
    assert_same,
    assert_same_model,
    mesh_of,
    random_mesh,
    random_placements,
    refusal,
    whole,
)
from torch import nn
from torch.distributed.tensor import DTensor

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.job.simulator import simulate


def test_reshard_gives_back_exact_values_and_gradients(workers):
    def script():
        job, rng = mw.init_mesh(dp=4), random.Random(0)
        torch.manual_seed(0)
        for _ in range(150):
            shape = [rng.choice([0, 1, 2, 3, 5, 6, 9]) for _ in range(rng.randint(0, 3))]
            value, seed = (torch.randint(-9, 9, shape).float() for _ in range(2))
            first = random_mesh(rng, job)
            second = rng.choice([first, random_mesh(rng, job), random_mesh(rng, job)])
            source, target = (random_placements(rng, mesh, value) for mesh in (first, second))
            case = f"{shape} from {source} on {first} to {target} on {second}"

            x = mw.shard_tensor(value, first, source, requires_grad=True)
            y = mw.reshard(x, second, target)
            assert (y.process_mesh, y.shape) == (second, value.shape), case
            assert torch.equal(y.to_local(), mw.shard_tensor(value, second, target).to_local()) or (
                Partial() in target
            ), case
            assert job.rank in second or y.to_local().numel() == 0, case
            assert torch.equal(whole(y), value), case
            y.backward(mw.shard_tensor(seed, second, random_placements(rng, second, seed)))
            assert x.grad.process_mesh == first, case
            assert torch.equal(whole(x.grad), seed), case

    workers(4).run(script)


def test_a_move_between_meshes_sends_each_element_once_and_gathers_nothing():
    def script(job):
        x = mw.shard_tensor(torch.ones(5, 6), mesh_of(job, [0, 1]), [Shard(0)])
        with mw.record_collectives(job) as traffic:
            mw.reshard(x, mesh_of(job, [2, 3, 4]), [Shard(1)])
        return [(exchange.kind, exchange.bytes) for exchange in traffic]

    senders = [[("send", rows * 6 * 4)] for rows in (3, 2)]
    assert simulate({"dp": 5}, script) == senders + [[("receive", 0)]] * 3


def test_a_marked_tensor_is_a_dtensor_with_torch_chunks_for_pieces(workers):
    def script():
        mesh = mw.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
        torch.manual_seed(mesh.rank)
        parameter = mw.shard_tensor(nn.Parameter(torch.randn(5, 3)), mesh, [Shard(0), Shard(-1)])
        first = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
        assert isinstance(parameter, DTensor) or torch.__version__ < (2, 12)
        assert isinstance(parameter, nn.Parameter)
        assert parameter.requires_grad and parameter.is_leaf
        assert parameter.placements == (Shard(0), Shard(1))
        assert torch.equal(
            parameter.to_local(), first.chunk(2)[mesh.rank // 2].chunk(2, 1)[mesh.rank % 2]
        )
        assert torch.equal(parameter.full_tensor(), first)
        assert parameter.device_mesh.mesh.tolist() == [[0, 1], [2, 3]]
        assert parameter.device_mesh.get_group("tp") is mesh.get_group("tp")
        assert parameter.redistribute(
            parameter.device_mesh, [Replicate()] * 2
        ).to_local().shape == (5, 3)

        made = mw.dtensor_from_fn(torch.full, mesh, [Shard(0)], (3,), 7, dtype=torch.int32)
        assert (made.tolist(), made.dtype) == ([7, 7, 7], torch.int32)
        assert mw.shard_tensor([[1, 2]], mesh, [], torch.float64).numpy().tolist() == [[1.0, 2.0]]

    workers(4).run(script)


def test_a_marked_model_can_be_copied_cast_saved_and_loaded(workers, tmp_path):
    def script():
        mesh = mw.init_mesh(tp=4)

        def build(seed, dim):
            torch.manual_seed(seed)
            model = nn.Linear(5, 7)
            if dim is not None:
                model.weight = mw.shard_tensor(model.weight, mesh, [Shard(dim)])
            return model

        model, reference = build(0, 0), build(0, None)
        twin = copy.deepcopy(model).double()
        nn.init.zeros_(twin.weight)
        assert (twin.weight.dtype, twin.weight.placements) == (torch.float64, (Shard(0),))
        assert_same_model(model, reference)

        file, other = io.BytesIO(), build(1, 1)
        torch.save(model.state_dict(), file)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        assert_same_model(other, reference)

        other = build(1, 1)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        dcp.load(other.state_dict(), checkpoint_id=tmp_path)
        assert_same_model(other, reference)

        other.weight.data = torch.ones(7, 5)
        assert other.weight.placements == (Shard(1),)
        assert_same(other.weight, torch.ones(7, 5))

    workers(4).run(script)


def test_a_model_on_the_meta_device_is_marked_and_then_initialised_alike_in_any_layout():
    def script(mesh, dim):
        model = nn.Linear(10, 6, bias=False, device="meta")
        model.weight = mw.shard_tensor(model.weight, mesh, [Shard(dim)])
        torch.manual_seed(0)
        model.to_empty(device="cpu").reset_parameters()
        return whole(model.weight)

    (expected,) = simulate({"tp": 1}, lambda mesh: script(mesh, 0))
    assert expected.unique().numel() == 60
    for ranks, dim in [(2, 0), (4, 0), (4, 1)]:
        for found in simulate({"tp": ranks}, lambda mesh, dim=dim: script(mesh, dim)):
            assert torch.equal(found, expected)


def test_a_pipeline_by_meshes_trains_as_one_device(workers):
    def script():
        stages = [mw.ProcessMesh(ranks, dim_names=["tp"]) for ranks in ([0, 1], [2, 3])]

        class Net(nn.Module):
            def __init__(self, marked):
                super().__init__()
                torch.manual_seed(0)
                self.a, self.b = nn.Parameter(torch.randn(8, 16)), nn.Parameter(torch.randn(16, 4))
                self.everywhere = nn.Parameter(torch.rand(16))
                self.hop = lambda h: h
                if marked:
                    self.a = mw.shard_tensor(self.a, stages[0], [Shard(1)])
                    self.b = mw.shard_tensor(self.b, stages[1], [Shard(0)])
                    self.hop = lambda h: mw.reshard(h, stages[1], [Shard(1)])

            def forward(self, x):
                return (
                    self.hop(torch.relu(x @ self.a) * self.everywhere) + self.everywhere
                ) @ self.b

        def train(net, optimizer, clip):
            record = []
            for _ in range(3):
                optimizer.zero_grad()
                loss = F.mse_loss(net(x), y)
                loss.backward()
                record += [loss.item(), clip(net.parameters(), 1.0).item()]
                optimizer.step()
            return record

        net, reference = Net(True), Net(False)
        x, y = torch.randn(5, 8), torch.randn(5, 4)
        optimizer = mw.shard_optimizer(torch.optim.SGD(net.parameters(), lr=0.1))
        found = train(net, optimizer, mw.clip_grad_norm_)
        optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
        assert found == pytest.approx(
            train(reference, optimizer, nn.utils.clip_grad_norm_), rel=1e-5
        )
        assert type(net.everywhere.grad) is torch.Tensor
        assert_same_model(net, reference)

    workers(4).run(script)


def test_shard_tensor_inside_forward_passes_the_gradient_on():
    def script(mesh):
        class Scale(nn.Linear):
            def forward(self, x):
                return x * mw.shard_tensor(self.weight, mesh, [Shard(0)])

        layer = Scale(2, 3)
        mw.unshard_dtensor(layer(torch.full((3, 2), 4.0))).sum().backward()
        return layer.weight.grad.tolist()

    assert simulate({"tp": 2}, script) == [[[4.0, 4.0]] * 3] * 2


def test_each_rank_may_work_on_its_own_submesh():
    def script(job):
        mesh = job.get_submesh_with_dim("tp")
        x = mw.shard_tensor(torch.arange(3.0) + job.rank // 2, mesh, [Shard(0)])
        return x.sum().item()

    assert simulate({"dp": 2, "tp": 2}, script) == [3.0, 3.0, 6.0, 6.0]


def test_bad_input_raises_on_every_rank_and_leaves_the_job_usable(workers):
    def script():
        left, right = mw.ProcessMesh([0, 1], ["tp"]), mw.ProcessMesh([2, 3], ["tp"])
        x = torch.ones(4, 6)
        a, b = mw.shard_tensor(nn.Parameter(x), left, [Shard(0)]), mw.shard_tensor(x, right, [])
        refusal(lambda: mw.shard_tensor(x, left, [Shard(0), Shard(1)]), "[4, 6]", "2 placements")
        refusal(lambda: mw.reshard(a, right, [Shard(2)]), "[4, 6]", "no dimension 2", "0 to 1")
        refusal(lambda: mw.shard_tensor(x, left, Shard(0)), "Give a list")
        refusal(lambda: mw.shard_tensor(x, [0, 1], []), "Give a ProcessMesh")
        refusal(lambda: mw.reshard(a, left, [Partial("product")]), "product", '"sum"')
        refusal(lambda: mw.shard_tensor(x, left, [mw.SegmentedShard(0, [3])]), "[4, 6]", "segments")
        refusal(lambda: mw.ProcessMesh([0, 1, 1]), "rank 1 twice")
        refusal(lambda: mw.ProcessMesh([0, 4]), "rank 4", "0 to 3")
        refusal(lambda: mw.shard_tensor(a, left, [Shard(1)]), "[4, 6]", "marked twice", "reshard")
        refusal(lambda: a + b, "`add`", "[4, 6]", "ranks [2, 3]", "reshard")
        refusal(lambda: mw.unshard_dtensor(x), "[4, 6]", "shard_tensor")
        refusal(lambda: mw.shard_tensor(x[: 1 + left.rank // 3], left, []), "rank 3", "[2, 6]")
        refusal(lambda: b.as_strided((2, 2), (1, 1)), "as_strided", "[4, 6]")
        return (mw.reshard(a, right, []) + b).sum().item()

    assert workers(4).run(script) == [48.0] * 4


def test_a_mesh_is_indexed_as_an_array():
    def script(mesh):
        assert (mesh[1].process_ids, mesh[1].dim_names) == ([4, 5, 6, 7], ["dp", "tp"])
        assert (mesh[:, 1].mesh.tolist(), mesh[:, 1].dim_names) == ([[2, 3], [6, 7]], ["pp", "tp"])
        assert (mesh[-1, :, :1].shape, mesh[1, 0, 1].process_ids) == ([2, 1], [5])
        assert mesh.get_mesh_with_dim("tp").dim_names == ["tp", "pp", "dp"]
        assert mesh.get_mesh_with_dim("mp", 1).mesh.tolist() == [[1, 3], [5, 7]]
        assert mesh.get_mesh_with_dim("pp")[0] == mesh[0] != mesh[1]
        assert len({mesh[0], mesh[0], mesh[1]}) == 2
        assert [mesh[1].get_rank_by_dim_and_process_id("dp", rank) for rank in (0, 6)] == [-1, 1]
        refusal(lambda: mesh[0, 0, 0, 0], "at most 3")
        refusal(lambda: mesh[2:], "not a mesh")
        refusal(lambda: mesh.get_dim_size("ep"), "no axis 'ep'")
        with pytest.raises(IndexError):
            mesh[2]
        inner = mesh[0].get_submesh_with_dim("dp")
        return inner and inner.process_ids

    assert simulate({"pp": 2, "dp": 2, "tp": 2}, script) == [[0, 2], [1, 3]] * 2 + [None] * 4


def test_the_first_example_of_the_manual_trains(workers):
    page = (Path(__file__).parents[2] / "docs" / "semi-automatic.md").read_text()
    example = page.split("```python\n")[1].split("```")[0]

    def script():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example, {})
        return [float(line.split()[1]) for line in printed.getvalue().splitlines()]

    losses, *others = workers(4).run(script)
    assert losses[0] > losses[1] > losses[2] and others == [[]] * 3
