import pytest
import torch
from support.eager import assert_same, mesh_of, refusal

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.job.simulator import simulate


@pytest.mark.parametrize("rows", [(2, 2, 1, 0), (0, 3, 1, 4), (0, 0, 0, 0)], ids=str)
def test_pieces_of_any_sizes_are_laid_end_to_end(workers, rows):
    def script():
        mesh = mw.init_mesh(dp=2, tp=2)
        value = torch.arange(sum(rows) * 3.0).view(-1, 3)
        local = value.split(rows)[mesh.rank].clone().requires_grad_()
        joined = mw.dtensor_from_local(local, mesh, [Shard(0), Shard(0)])
        assert joined.placements == (Shard(0), Shard(0))
        assert_same(joined, value)
        (joined * value).sum().backward()
        assert torch.equal(local.grad, local)

    workers(4).run(script)


@pytest.mark.parametrize(
    ("kind", "value", "gradients"),
    [
        ("sum", 7, [1, 1, 1]),
        ("avg", 7 / 3, [1 / 3] * 3),
        ("max", 3, [0, 0.5, 0.5]),
        ("min", 1, [1, 0, 0]),
    ],
)
def test_terms_are_reduced_and_get_their_gradients(kind, value, gradients):
    def script(job):
        mesh = mesh_of(job, [0, 1, 2])
        term = torch.tensor([1.0, 3.0, 3.0, 99.0][job.rank], requires_grad=True)
        total = mw.dtensor_from_local(term, mesh, [Partial(kind)])
        total.backward()
        return total.item(), term.grad and term.grad.item()

    values, found = zip(*simulate({"dp": 4}, script))
    assert values == pytest.approx([value] * 4)
    assert (found[:3], found[3]) == (pytest.approx(gradients), None)


def test_the_gradient_of_a_local_piece_has_the_placements_given():
    def script(mesh):
        x = mw.shard_tensor(torch.ones(3), mesh, [Replicate()], requires_grad=True)
        (mw.dtensor_to_local(x, mesh, [Partial()]) * (mesh.rank + 1)).sum().backward()
        refusal(lambda: mw.dtensor_to_local(x, mesh, [Shard(0)]), "[3]", "Reshard it first")
        return x.grad.tolist()

    assert simulate({"dp": 2}, script) == [[3.0] * 3] * 2


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_local_map_is_right_for_uneven_shards_and_for_gradients(rows):
    def piecewise(x, w, scale, *, shift):
        y = (x @ w).tanh() * scale + shift
        return {"rows": y[x[:, 0] > 0], "total": y.sum(), "size": w.square().sum(), "note": "hi"}

    def script(job):
        mesh = mesh_of(job, [[4, 1], [2, 3]])
        torch.manual_seed(0)
        plain = [torch.randn(shape, requires_grad=True) for shape in ((rows, 4), (4, 5), ())]
        x = mw.shard_tensor(plain[0], mesh, [Shard(0), Replicate()])
        w = mw.shard_tensor(plain[1], mesh, [Replicate(), Shard(1)])
        shift = plain[2].detach().requires_grad_()
        placements = [[Shard(0), Shard(1)], [Partial(), Partial()], [Replicate(), Partial()], None]
        found = mw.local_map(piecewise, placements)(x, w, 2, shift=shift)
        expected = piecewise(*plain[:2], 2, shift=plain[2])
        for results in (found, expected):
            assert results.pop("note") == "hi"
            (results["rows"].sin().sum() + results["total"] * results["size"]).backward()
        for name, result in expected.items():
            assert_same(found[name], result, name)
        for ours, theirs in zip((x, w, shift), plain):
            assert_same(ours.grad, theirs.grad)

    simulate({"dp": 5}, script)


def test_local_map_moves_inputs_only_when_asked():
    def script(mesh):
        x = mw.shard_tensor(torch.arange(6.0).view(3, 2), mesh, [Shard(1)])
        options = {"out_placements": [Shard(0)], "in_placements": [[Shard(0)]]}
        refusal(lambda: mw.local_map(torch.fliplr, **options)(x), "[3, 2]", "reshard_inputs=True")
        flat = mw.local_map(torch.clone, [Shard(0)])(x.view(-1))
        return mw.local_map(torch.fliplr, **options, reshard_inputs=True)(x).tolist(), flat.tolist()

    assert simulate({"dp": 2}, script) == [([[1, 0], [3, 2], [5, 4]], list(range(6)))] * 2


def test_bad_pieces_raise_on_every_rank():
    def script(job):
        mesh, weight = mesh_of(job, [0, 1]), torch.ones(2, requires_grad=True)
        x, wide = mw.shard_tensor(torch.ones(3, 2), mesh, [Shard(0)]), torch.ones(1, 1 + job.rank)
        refusal(lambda: mw.dtensor_from_local(wide, mesh, [Shard(0)]), "[1, 1]", "[1, 2]")
        refusal(lambda: mw.dtensor_from_local(None, mesh, []), "rank 0", "no piece")
        refusal(lambda: mw.local_map(torch.clone, [Replicate()])(x), "result 0 of clone", "[2, 2]")
        refusal(lambda: mw.local_map(lambda x: (x, x), [Shard(0)])(x), "out_placements")
        refusal(lambda: mw.local_map(lambda x: x * weight, [Shard(0)])(x), "[2]", "Pass it as one")
        refusal(lambda: mw.local_map(torch.clone, [Shard(0)])(wide), "process_mesh")
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            mw.local_map(lambda x: x[1], [Partial()])(x)
        return x.sum().item()

    assert simulate({"dp": 3}, script) == [6.0] * 3
