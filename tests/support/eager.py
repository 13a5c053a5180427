"""Comparing distributed tensors with plain ones."""

import math

import pytest
import torch

import meshwright as mw
from meshwright.dynamic.tensors import MeshTensor


def whole(tensor):
    return mw.unshard_dtensor(tensor).detach() if isinstance(tensor, MeshTensor) else tensor


def assert_same(found, expected, name="", **tolerances):
    if expected is None or found is None:
        assert found is expected, name
        return
    found = whole(found).to(expected.device)
    torch.testing.assert_close(found, expected, msg=lambda m: f"{name}: {m}", **tolerances)


def assert_same_model(model, reference, *, gradients=True):
    ours, theirs = dict(model.named_parameters()), dict(reference.named_parameters())
    assert list(ours) == list(theirs)
    for name, parameter in theirs.items():
        assert_same(ours[name], parameter.detach(), name, rtol=1e-5, atol=1e-6)
        if gradients:
            assert_same(ours[name].grad, parameter.grad, f"{name}.grad", rtol=1e-4, atol=1e-6)


def mesh_of(job, ranks, names=None):
    """A mesh in the same job, real or simulated, as `job`."""
    ranks = torch.tensor(ranks).numpy()
    return job._part(ranks, names or [f"d{axis}" for axis in range(ranks.ndim)])


def random_mesh(rng, job):
    world = len(job.process_ids)
    shapes = [(1,), (2,), (3,), (4,), (2, 2), (1, 2), (3, 1), (2, 1, 2)]
    shape = rng.choice([shape for shape in shapes if math.prod(shape) <= world])
    ranks = rng.sample(range(world), math.prod(shape))
    return mesh_of(job, torch.tensor(ranks).view(shape).tolist())


def random_placements(rng, mesh, tensor):
    options = [mw.Replicate(), *(mw.Shard(dim) for dim in range(tensor.ndim) for _ in range(2))]
    options += [mw.Partial()] * tensor.is_floating_point()
    options += [mw.SegmentedShard(d, [2, n - 2]) for d, n in enumerate(tensor.shape) if n > 3]
    return [rng.choice(options) for _ in range(mesh.ndim)]


def refusal(call, *words):
    """Check that `call` raises one of our errors, which has all the words."""
    with pytest.raises(mw.InputError) as raised:
        call()
    for word in words:
        assert word in str(raised.value)
    return True
