"""A split sequence, a split image, and experts on sub-meshes, in the user's own loop."""

from functools import partial

import pytest
import torch
from support.eager import assert_same, assert_same_model, refusal
from support.marked import MEGATRON, batches, llama
from torch import nn

import meshwright as mw
from meshwright import Partial, Replicate, Shard


def context_config(backend):
    plan = {
        "model": mw.PrepareContextParallel(backend),
        "model.layers.*.self_attn": mw.ContextParallel(backend),
    }
    return {"cp_config": {"parallelize_plan": plan}}


@pytest.mark.parametrize("backend", ["p2p", "all2all"])
@pytest.mark.parametrize("others", [{}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)])
def test_cp_config_matches_one_device(backend, others):
    reference, batch = llama(1), next(batches(1, rows=4, length=8))
    expected = reference(**batch).loss
    expected.backward()
    config = context_config(backend) | (
        {"mp_config": {"parallelize_plan": MEGATRON}} if others else {}
    )

    def script(mesh):
        model, lengths = mw.parallelize(llama(1), None, mesh, config)[0], []
        model.model.layers[0].mlp.up_proj.register_forward_hook(
            lambda _, __, output: lengths.append(output.to_local().shape[1])
        )
        with mw.record_collectives(mesh) as traffic:
            loss = model(**batch).loss
            loss.backward()
        assert_same(loss, expected.detach())
        assert_same_model(model, reference)
        assert lengths == [4]
        inside = [e for e in traffic if e.axis == "cp" and e.module.endswith("self_attn")]
        return [e.kind for e in inside if e.phase == "forward"]

    for kinds in mw.simulate({"cp": 2, **others}, script):
        if not others:
            assert kinds == (["all_gather"] * 2 if backend == "p2p" else ["all_to_all"] * 4)


@pytest.mark.slow
def test_cp_config_trains_under_to_static():
    reference, batch = llama(1), next(batches(1, rows=4, length=8))
    reference(**batch).loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    def script(mesh):
        model = mw.parallelize(llama(1), None, mesh, context_config("p2p"))[0]
        run = mw.to_static(model, [batch], None, torch.optim.SGD(model.parameters(), lr=0.1))
        run(batch)
        assert_same_model(model, reference, gradients=False)

    mw.simulate({"cp": 2}, script)


def test_what_cp_config_refuses():
    def planned(mesh, style):
        config = {"cp_config": {"parallelize_plan": {"0": style}}}
        return mw.parallelize(nn.Sequential(nn.Linear(2, 2)), None, mesh, config)[0]

    def script(mesh):
        refusal(lambda: mw.ContextParallel("ring"), "p2p")
        refusal(lambda: planned(mesh, mw.ColWiseParallel()), "mp_config")
        refusal(lambda: planned(mw.init_mesh(dp=2), mw.ContextParallel()), "no axis 'cp'")
        model = planned(mw.ProcessMesh([0, 1], ["sep"]), mw.ContextParallel())
        refusal(lambda: model(torch.ones(2, 2, 2)), "does not call")

    mw.simulate({"cp": 2}, script)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(2, 2, 3, padding=1), (2, 2, 4, 12)),
        (lambda: nn.Conv2d(2, 2, (2, 3), stride=2, padding=(0, 2), groups=2), (3, 2, 8, 11)),
        (
            lambda: nn.Conv2d(2, 2, (2, 4), padding="same", dilation=(1, 3), bias=False),
            (2, 2, 3, 7),
        ),
        (lambda: nn.Conv1d(2, 2, 3, padding="valid"), (2, 2, 6)),
    ],
    ids=["plain", "strided", "wider than a piece", "empty pieces"],
)
def test_conv_parallel_matches_one_device_and_gathers_nothing(make, shape):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(make(), nn.Tanh(), make()), torch.randn(shape, requires_grad=True)

    reference, whole = build()
    expected = reference(whole)
    expected.square().sum().backward()

    def script(mesh):
        (model, x), placements = build(), (Shard(0), Shard(len(shape) - 1))
        config = {"mp_config": {"parallelize_plan": {"0|2": mw.ConvParallel()}}}
        mw.parallelize(model, None, mesh, config)
        x = mw.shard_tensor(x, mesh, placements)
        with mw.record_collectives(mesh) as traffic:
            output = model(x)
            output.square().sum().backward()
        assert not {e.kind for e in traffic} & {"all_gather", "all_to_all"}
        assert output.placements == x.grad.placements == placements
        assert_same(output, expected.detach())
        assert_same(x.grad, whole.grad)
        assert_same_model(model, reference)

    mw.simulate({"dp": 2, "tp": 3}, script)


def test_conv_parallel_refuses_other_modules():
    config = {"mp_config": {"parallelize_plan": {"0": mw.ConvParallel()}}}
    for module in nn.Linear(2, 2), nn.Conv2d(2, 2, 3, padding_mode="reflect"):
        apply = partial(mw.parallelize, nn.Sequential(module), None, mw.init_mesh(tp=1), config)
        refusal(apply, "ConvParallel cannot split 0")


def experts():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(4, 3) for _ in range(2)), torch.randn(
        3, 8, 4, requires_grad=True
    )


@pytest.mark.parametrize("divided", [True, False], ids=["chunks", "copies"])
@pytest.mark.parametrize("sizes", [{"ep": 2}, {"dp": 2, "ep": 2}], ids=["ep", "dp-ep"])
def test_experts_on_sub_meshes_match_one_device(sizes, divided):
    reference, whole = experts()
    results = [f(x) for f, x in zip(reference, whole.chunk(2) if divided else [whole] * 2)]
    expected = torch.cat(results) if divided else sum(results)
    expected.square().sum().backward()

    def script(mesh):
        (model, x), rows = experts(), [Shard(1)] * (mesh.ndim - 1)
        homes = [mesh.get_mesh_with_dim("ep", index) for index in range(2)]
        for expert, home in zip(model, homes):
            mw.shard_layer(expert, home)
        optimizer = mw.shard_optimizer(torch.optim.SGD(model.parameters(), lr=0.0))
        x = mw.shard_tensor(x, mesh, [*rows, Shard(1)])
        taken, given = (Shard(0), Shard(0)) if divided else (Replicate(), Partial())
        with mw.record_collectives(mesh) as traffic:
            parts = mw.moe_sub_mesh_tensors(x, mesh, "ep", [*rows, taken])
            results = [expert(part) for expert, part in zip(model, parts)]
            output = mw.moe_global_mesh_tensor(results, mesh, [*rows, given], "ep")
        assert [e.kind for e in traffic] == ["all_to_all" if divided else "all_gather"]
        assert [part.process_mesh for part in parts] == homes
        assert output.placements == (*rows, given)
        output.square().sum().backward()
        optimizer.step()
        assert_same(output, expected.detach())
        assert_same(x.grad, whole.grad)
        assert_same_model(model, reference)
        join = mw.moe_global_mesh_tensor
        refusal(lambda: join(results, mesh, [*rows, Replicate()]), "Partial() to add")
        refusal(lambda: join(results[:1], mesh, [*rows, given]), "one of that shape")

    mw.simulate(sizes, script)


def test_an_unused_sub_mesh_tensor_has_a_gradient_of_zeros():
    def script(mesh):
        x = mw.shard_tensor(torch.ones(4), mesh, [Shard(0)], requires_grad=True)
        mw.moe_sub_mesh_tensors(x)[1].sum().backward()
        return x.grad.tolist()

    assert mw.simulate(2, script) == [[0, 0, 1, 1]] * 2


def test_to_static_refuses_what_is_for_the_users_own_loop():
    class Calling(nn.Sequential):
        def forward(self, x):
            return self.call(self[0], x)

    def script(mesh):
        calls = {
            "ConvParallel": lambda conv, x: conv(x),
            "torch.bmm": lambda _, x: mw.moe_sub_mesh_tensors(x, mesh, 0, [Shard(0)]),
            "selective": lambda _, x: mw.recompute(torch.tanh, x, keep=["mm"]),
        }
        config = {"mp_config": {"parallelize_plan": {"0": mw.ConvParallel()}}}
        for word, call in calls.items():
            model = mw.parallelize(Calling(nn.Conv1d(2, 2, 3)), None, mesh, config)[0]
            model.call = call
            refusal(partial(mw.to_static, model, [torch.ones(2, 2, 6)]), word)

    mw.simulate({"tp": 2}, script)
