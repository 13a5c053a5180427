"""The calls that training loops ported from Paddle make, and the public simulator."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_same, assert_same_model, refusal
from torch import nn
from torch.distributed.tensor import Shard as TorchShard
from torch.utils.data import DataLoader

import meshwright as mw
from meshwright import Partial, Replicate, Shard


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def rows(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(rows(4, 6)), rows(4, 4)).backward()
        optimizer.step()


def test_a_simulated_script_makes_its_own_meshes_and_has_its_own_generator():
    def script(job):
        drawn = torch.rand(3)
        assert mw.init_mesh(dp=2, tp=2).transport is job.transport
        x = mw.shard_tensor(torch.arange(4.0), mw.ProcessMesh([3, 1]), [Shard(0)])
        return x.to_local().tolist(), x.sum().item(), torch.cat([drawn, torch.rand(3)])

    pieces, sums, drawn = zip(*mw.simulate(4, script))
    assert pieces == ([], [2, 3], [], [0, 1]) and sums == (6,) * 4
    expected = torch.cat([torch.rand(3), torch.rand(3)])
    assert all(torch.equal(own, expected) for own in drawn)
    assert mw.init_mesh().process_ids == [0]


def test_simulate_runs_a_file(tmp_path):
    path = tmp_path / "script.py"
    path.write_text("import meshwright as mw\nline = mw.init_mesh(dp=2, tp=2)['dp'].process_ids")
    assert [names["line"] for names in mw.simulate(4, path)] == [[0, 2], [1, 3]] * 2
    refusal(lambda: mw.simulate(2, tmp_path / "none.py"), "none.py", "path of a Python file")
    refusal(lambda: mw.simulate("dp=2", path), "sizes")
    refusal(lambda: mw.simulate(2, path), "needs 4 ranks")
    refusal(lambda: mw.simulate(2, lambda job: job[:1]["dp"]), "rank 1 is not in")


def test_to_static_with_no_mark_uses_the_simulated_ranks_and_has_a_program_for_each_mode():
    reference = mlp()
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), 1)

    def script(_):
        model, batch = mlp(), (rows(4, 6), rows(4, 4))
        run = mw.to_static(model, [batch], F.mse_loss, torch.optim.SGD(model.parameters(), lr=0.1))
        assert run.plan.mesh.sizes == {"dp": 2}
        assert run.dist_main_program("train") == run.dist_main_program()
        refusal(lambda: run.dist_main_program("eval"), "run.eval()")
        refusal(lambda: run.dist_main_program("test"), "'test'", "predict")
        run(*batch)
        run.eval()(*batch)
        assert "update" in run.dist_main_program("train")
        assert "update" not in run.dist_main_program("eval")
        assert "gradient" in run.serial_main_program("train")
        torch.testing.assert_close(run.full_state_dict(), reference.state_dict())

    mw.simulate(2, script)


def test_a_loader_can_be_called_and_takes_nested_meshes():
    x, mask, y = rows(6, 2), rows(6, 3), rows(6, 4)
    source = DataLoader([([x[i], mask[i]], y[i]) for i in range(6)], batch_size=6)

    def script(mesh):
        first, last = mesh[0], mesh[1]
        for dims, of_mask in ("dp", Shard(0)), ([["dp", None], "dp"], Replicate()):
            loader = mw.shard_dataloader(source, [[first, last], last], shard_dims=dims)
            ((inputs, labels),) = loader()
            found = [*inputs, labels]
            assert [t.process_mesh for t in found] == [first, last, last]
            assert [t.placements for t in found] == [(Shard(0),), (of_mask,), (Shard(0),)]
            for tensor, expected in zip(found, (x, mask, y)):
                assert_same(tensor, expected)
        refusal(lambda: list(mw.shard_dataloader(source, [[first] * 3, last])), "2 parts")

    mw.simulate({"pp": 2, "dp": 2}, script)


@pytest.mark.parametrize("marked", [False, True], ids=["plain", "marked"])
def test_a_function_places_the_optimizers_state(marked):
    reference = mlp()
    expected = torch.optim.AdamW(reference.parameters(), lr=0.01)
    train(reference, expected)

    def script(mesh):
        asked = []

        def shard_fn(name, parameter, state):
            asked.append(name)
            return mw.shard_tensor(state, mesh, [Shard(0)]) if name == "exp_avg" else state

        model = mw.shard_layer(mlp(), mesh) if marked else mlp()
        optimizer = mw.shard_optimizer(torch.optim.AdamW(model.parameters(), lr=0.01), shard_fn)
        train(model, optimizer)
        assert_same_model(model, reference)
        assert asked == ["exp_avg", "exp_avg_sq"] * 4
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            assert optimizer.state[ours]["exp_avg"].placements == (Shard(0),)
            assert_same(optimizer.state[ours]["exp_avg"], expected.state[theirs]["exp_avg"])
        batch = rows(4, 6), rows(4, 4)
        refusal(lambda: mw.to_static(model, [batch], F.mse_loss, optimizer), "function as shard_fn")

    mw.simulate(2, script)


def test_shard_order_says_which_axis_cuts_first():
    ordered = [Shard(0, shard_order=1), Shard(0, shard_order=0)]
    assert type(Shard(0)) is TorchShard and isinstance(TorchShard(0), Shard)
    assert pickle.loads(pickle.dumps(ordered)) == ordered != [Shard(0), Shard(0)]

    def script(mesh):
        whole = torch.arange(8.0)
        x = mw.shard_tensor(whole, mesh, ordered, requires_grad=True)
        usual = mw.reshard(x, mesh, [Shard(0), Shard(0)])
        assert usual.to_local().tolist() == [2 * mesh.rank, 2 * mesh.rank + 1]
        assert_same(mw.dtensor_from_local(x.to_local(), mesh, ordered), whole)
        squares = mw.local_map(torch.square, [ordered], [ordered])(x)
        assert_same(squares, whole**2)
        (squares + usual).sum().backward()
        assert_same(x.grad, 2 * whole + 1)
        refusal(lambda: mw.reshard(x, mesh, [ordered[0], Shard(0)]), "shard_order")
        refusal(lambda: mw.local_map(torch.square, [ordered]), "in_placements")
        return x.to_local().tolist()

    assert mw.simulate({"dp": 2, "tp": 2}, script) == [[0, 1], [4, 5], [2, 3], [6, 7]]


class LocalLoss(mw.LocalLayer):
    def __init__(self, *attrs):
        super().__init__(*attrs)
        self.inner = mlp()

    def forward(self, x, scale):
        self.seen = tuple(x.shape)
        return (self.inner(x) * scale).square().sum()


@pytest.mark.parametrize("marked", [False, True], ids=["plain", "marked"])
def test_a_local_layer_matches_one_device(marked):
    reference, given = mlp(), [rows(5, 6).requires_grad_(), rows(4).requires_grad_()]
    expected = (reference(given[0]) * given[1]).square().sum()
    expected.backward()

    def script(mesh):
        layer = LocalLoss([(mesh, [Partial()])], [None, (mesh, [Partial()])])
        layer = mw.shard_layer(layer, mesh) if marked else layer
        x = mw.shard_tensor(rows(5, 6), mesh, [Shard(0)], requires_grad=True)
        scale = mw.shard_tensor(rows(4), mesh, [Replicate()], requires_grad=True)
        loss = layer(x, scale)
        assert loss.placements == (Partial(),)
        loss.backward()
        assert_same(loss, expected.detach())
        assert_same_model(layer.inner, reference)
        assert_same(x.grad, given[0].grad)
        assert_same(scale.grad, given[1].grad)
        wrong = LocalLoss([(mesh, [Replicate()])], [None, (mesh, [Partial()])])
        refusal(lambda: wrong(x, scale), "grad_dist_attrs", '"dp"')
        refusal(lambda: LocalLoss([[Partial()]])(x, scale), "(mesh, placements)")
        return layer.seen

    assert mw.simulate(2, script) == [(3, 6), (2, 6)]


def test_a_local_layer_trains_under_to_static():
    reference, batch = mlp(), [rows(4, 6), rows(4)]
    expected = (reference(batch[0]) * batch[1]).square().sum()
    expected.backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    def script(mesh):
        layer = LocalLoss([(mesh, [Partial()])], [(mesh, [Shard(0)]), (mesh, [Partial()])])
        optimizer = torch.optim.SGD(mw.shard_layer(layer, mesh).parameters(), lr=0.1)
        run = mw.to_static(layer, [batch], None, optimizer)
        assert_same(run(*batch), expected.detach())
        assert_same_model(layer.inner, reference, gradients=False)

    mw.simulate(2, script)
