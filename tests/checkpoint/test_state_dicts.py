"""`save_state_dict` and `load_state_dict`, in the user's own loop."""

import pytest
import torch
from support.compare import adamw, assert_tensors_match, on_one_device
from support.small import Mlp, mse, vectors

import meshwright as mw
from meshwright.job.simulator import simulate


def marked(mesh, dim, seed=0):
    def mark(name, module, mesh):
        if name.endswith("up"):
            module.weight = mw.shard_tensor(module.weight, mesh, [mw.Shard(dim)])

    model = mw.shard_layer(Mlp(seed), mesh, mark)
    return model, mw.shard_optimizer(adamw(model))


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        mse(model(*batch), batch).backward()
        optimizer.step()


def test_a_loop_resumes_on_another_mesh(tmp_path):
    def before(mesh):
        model, optimizer = marked(mesh, 0)
        train(model, optimizer, vectors()[:2])
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
        mw.save_state_dict(state, tmp_path)

    def after(mesh):
        model, optimizer = marked(mesh[1:], 1, seed=9)
        with pytest.raises(mw.InputError, match=r"has no model\.other"):
            mw.load_state_dict({"model": {**model.state_dict(), "other": torch.ones(1)}}, tmp_path)
        assert torch.equal(
            mw.unshard_dtensor(model.blocks[0].up.weight), Mlp(9).blocks[0].up.weight
        )
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 0}
        mw.load_state_dict(state, tmp_path)
        optimizer.load_state_dict(state["optimizer"])
        train(model, optimizer, vectors()[2:])
        assert state["epoch"] == 3
        return {name: mw.unshard_dtensor(tensor) for name, tensor in model.state_dict().items()}

    simulate({"dp": 2, "tp": 2}, before)
    expected = on_one_device(Mlp, vectors(), adamw, mse).weights
    for weights in simulate({"tp": 5}, after):
        assert_tensors_match(weights, expected)


def test_a_state_with_nan_does_not_replace_a_checkpoint(tmp_path):
    mw.save_state_dict({"w": torch.ones(2)}, tmp_path / "good")
    mw.save_state_dict(diverged := {"w": torch.tensor([1, torch.nan])}, tmp_path / "new")
    with pytest.raises(mw.InputError, match="w holds NaN"):
        mw.save_state_dict(diverged, tmp_path / "good")
    mw.load_state_dict(diverged, tmp_path / "good")
    assert diverged["w"].tolist() == [1, 1]
