"""Offloading changes no number. tests/cuda/test_offloading.py shows that it frees a device."""

from functools import partial

import pytest
import torch
from support.compare import adamw, check
from support.small import Mlp, OwnStep, mse, start, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api.preview import preview
from meshwright.backends.cpu.backend import CpuBackend
from meshwright.errors import MeshwrightWarning, UnsupportedError
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh
from meshwright.program.program import Compute, Offload, Prefetch, Wait
from meshwright.runtime.offloaded_activations import ActivationOffloader
from meshwright.runtime.offloaded_state import is_offloaded
from meshwright.runtime.optimizer_kinds import ELEMENTWISE

pytestmark = pytest.mark.filterwarnings("ignore:on CPUs, the copies")
SETTINGS = {
    torch.optim.SGD: {"momentum": 0.9, "dampening": 0.5},
    torch.optim.Adam: {"amsgrad": True},
    torch.optim.RMSprop: {"momentum": 0.9, "centered": True},
}


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_an_update_in_pieces_is_the_optimizers_own(kind, monkeypatch):
    monkeypatch.setattr(CpuBackend, "fill_elements", 16)
    made = []

    def make_optimizer(model):
        made.append(kind(model.parameters(), lr=0.01, **SETTINGS.get(kind, {})))
        return made[-1]

    options = {"make_optimizer": make_optimizer, "loss_fn": mse, "offload_optimizer": True}
    check({"dp": 1}, Mlp, vectors(), **options)
    ours, plain = (optimizer.state_dict()["state"] for optimizer in made)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-7)
    assert all(is_offloaded(key, entry) for key, entry in ours[0].items() if entry.ndim)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_offloaded_state_follows_the_shards(mode):
    options = {"sharding_stage": 2, "offload_optimizer": True, "mode": mode}
    check({"dp": 2, "tp": 2}, Mlp, vectors(), make_optimizer=adamw, loss_fn=mse, **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2}, {"sharding_stage": 3, "recompute": "full", "micro_batches": 2}),
        ({"pp": 2}, {"micro_batches": 4, "schedule": "zero_bubble"}),
        pytest.param({"tp": 2, "cp": 2}, {"sequence_parallel": True}, marks=pytest.mark.slow),
        pytest.param({"dp": 1}, {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_offloaded_activations_come_back(sizes, options, monkeypatch):
    calls, offload = [], ActivationOffloader.offload
    monkeypatch.setattr(ActivationOffloader, "offload", lambda *a: calls.append(1) or offload(*a))
    check(sizes, tiny_model, [token_batch(4, 16)], offload_activations=True, **options)
    assert calls


def test_each_copy_has_a_block_of_work_beside_it():
    strategy = mw.Strategy(offload_activations=True)
    model, batch = Mlp(blocks=4, width=16), vectors(1, 32, 16)[0]
    (program,) = preview(model, batch, Mesh.of({"dp": 1}), loss_fn=mse, strategy=strategy).programs
    steps = [step.instruction for step in program.steps]
    beside = []
    for at, copy in ((at, s) for at, s in enumerate(steps) if isinstance(s, Offload | Prefetch)):
        end = next(n for n, s in enumerate(steps) if isinstance(s, Wait) and s.reads == copy.writes)
        beside.append([s.block for s in steps[at:end] if isinstance(s, Compute)])
    assert len(beside) >= 6 and all(len(blocks) == 1 for blocks in beside)


def test_views_of_one_tensor_travel_once_and_keep_their_strides():
    base, offloader = torch.randn(300, 8), ActivationOffloader(torch.device("cpu"))
    tensors = [
        base[100:200].T,
        base[150:, 2:4],
        base[120].expand(5, 8),
        base[3] > 0,
        torch.ones(0, 3),
    ]
    (offloaded,) = offloader.offload(tensors)()
    back = offloader.prefetch(offloaded)()
    torch.testing.assert_close(back, tensors, rtol=0, atol=0, check_stride=True)
    assert sum(size for _, size in offloaded.buffers) < base[90:].nbytes
    assert back[0].untyped_storage() is back[1].untyped_storage() is not base.untyped_storage()


def test_what_cannot_be_offloaded_is_refused_and_cpus_are_warned():
    def starting(**options):
        return simulate({"dp": 1}, partial(start, **options))

    for kind in torch.optim.Adafactor, OwnStep:
        with pytest.raises(UnsupportedError, match=f"offload_optimizer .* {kind.__name__} cannot"):
            starting(
                make_optimizer=lambda m, kind=kind: kind(m.parameters()), offload_optimizer=True
            )
    with pytest.raises(UnsupportedError, match="dynamic mode does not carry out offload_activ"):
        starting(mode="dynamic", offload_activations=True)
    with pytest.raises(UnsupportedError, match="no repeated modules"):
        strategy, mesh = mw.Strategy(offload_activations=True), Mesh.of({"dp": 1})
        preview(
            nn.Linear(6, 1), torch.ones(6), mesh, loss_fn=lambda y, x: y.sum(), strategy=strategy
        )
    with pytest.warns(MeshwrightWarning, match="offload_optimizer take time, and save no memory"):
        starting(offload_optimizer=True)
