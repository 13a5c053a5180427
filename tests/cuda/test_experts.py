"""Experts as grouped products on the device: their numbers, and how often the host waits."""

from functools import partial

import pytest
import torch
from emulated.waits import counting_host_waits
from support.compare import adamw, check
from support.cuda import COMPILED, only_emulated
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.ir.experts import routed_mm, routed_outer
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.cuda
mixtral = partial(tiny_model, "mixtral", num_local_experts=6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "width"), [(37, 16), (37, 12), (1, 16), (0, 16)])
def test_idle_experts_and_rows_with_no_expert_give_zeros(dtype, rows, width):
    torch.manual_seed(0)
    x, y, weights = (
        torch.randint(-3, 4, shape).double() for shape in ((rows, 8), (rows, width), (5, 8, width))
    )
    ids = torch.tensor([0, 2, 3, -1, 7])[torch.randint(5, (rows,))]
    chosen = (ids[:, None] == torch.arange(5)).double()
    a, b, w = (tensor.to("cuda", dtype) for tensor in (x, y, weights))
    for matrices in (w, w.mT.contiguous().mT):
        found = routed_mm(a, matrices, ids.cuda()).cpu().double()
        assert found.equal(torch.einsum("sk,se,ekn->sn", x, chosen, weights))
    found = routed_outer(a, b, ids.cuda(), 5).cpu().double()
    assert found.equal(torch.einsum("sk,se,sn->ekn", x, chosen, y))


def test_rows_that_travel_in_parts_give_the_run_of_one_device():
    batches = [token_batch(4, 3), token_batch(5, 12, seed=1, padded=True)]
    check({"ep": 2, "tp": 2}, mixtral, batches, device="cuda", compile=COMPILED)


@only_emulated
@pytest.mark.parametrize(
    ("sizes", "precision", "each"),
    [
        ({"dp": 1}, "bf16", 0),
        ({"dp": 1}, "fp32", 1),
        ({"ep": 2}, "bf16", 1),
        ({"ep": 2}, "fp32", 1),
    ],
)
def test_a_layer_waits_only_to_route_or_where_torch_has_no_grouped_kernel(sizes, precision, each):
    def script(mesh):
        model, batch = mixtral(), token_batch(4, 16)
        strategy = mw.Strategy(precision=precision, compile=False, recompute="full")
        run = mw.distribute(model, adamw(model), batch, mesh, strategy=strategy)
        run(batch)
        mesh.transport.largest(0)
        with counting_host_waits() as waits:
            mesh.transport.largest(0)
            loss = run(batch)
            mesh.transport.largest(0)
            count = sum(waits.values())
            mesh.transport.largest(0)
        assert 4 < loss.item() < 6
        return count

    assert simulate(sizes, script, device="cuda")[0] == each * 2 * sizes.get("ep", 1)
