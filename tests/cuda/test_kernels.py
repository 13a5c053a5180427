"""Calls that differ on a CUDA device."""

import pytest
import torch
from support.compare import distance, on_mesh
from support.small import Mlp, mse, vectors

from meshwright._torch import assert_on_device
from meshwright.backends.async_copies import Download, upload
from meshwright.backends.matmul import product_into
from meshwright.job.simulator import simulate
from meshwright.runtime import inductor

pytestmark = pytest.mark.cuda


def test_a_16_bit_product_reaches_its_fp32_bucket_unrounded():
    torch.manual_seed(0)
    a, b = (torch.randn(64, n, device="cuda").bfloat16() for n in (48, 40))
    total, exact = torch.empty(48, 40, device="cuda"), a.double().T @ b.double()
    for times, add in enumerate((False, True), 1):
        product_into("aten", total, a.T, b, add)
        assert distance(total, times * exact) < 1e-5 * exact.norm()


def test_a_check_with_a_long_message_passes_on_good_data():
    holds = torch.ones((), dtype=torch.bool, device="cuda")
    assert_on_device(holds, "modèle." * 100)
    assert holds.item()


def test_the_host_may_reuse_a_tensor_as_soon_as_its_upload_has_begun():
    for source in torch.zeros(1 << 16), torch.zeros(1 << 16).pin_memory():
        copies = [upload(source.fill_(number), torch.device("cuda", 0)) for number in range(4)]
        assert Download(*(copy.mean() for copy in copies)).wait() == [0, 1, 2, 3]


def test_inductor_may_not_choose_its_kernels_by_their_time(monkeypatch):
    asked = []
    monkeypatch.setattr("meshwright.api.distribute.what_compiling_lacks", lambda _: "")
    monkeypatch.setattr(inductor, "inductor_compile", lambda m, _, own: asked.append(own) or m)
    options = {"loss_fn": mse, "compile": True}
    simulate({"dp": 1}, lambda mesh: on_mesh(mesh, Mlp, vectors(1), **options), device="cuda")
    assert asked and all(own["deterministic"] for own in asked)
