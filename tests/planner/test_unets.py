"""diffusers' UNets, whose skip connections and unequal blocks make the largest problems."""

import pytest
from support.compare import check
from support.unets import DENOISING, noisy_batch, tiny_unet
from support.work import busiest_share

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")


def share_of_a_matching_run(sizes, kind, steps=2, **changes):
    batches = [noisy_batch(tiny_unet(kind, **changes), seed=seed) for seed in range(steps)]
    records = check(
        sizes,
        lambda: tiny_unet(kind, **changes),
        batches,
        look=lambda run: run.plan,
        micro_batches=sizes.get("pp", 1),
        **DENOISING,
    )
    return busiest_share(records[0].seen)


def test_a_shallow_unet_matches_one_device_with_half_of_the_work():
    assert share_of_a_matching_run({"tp": 2}, "plain", steps=1, layers_per_block=1) < 0.51


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "conditional"])
@pytest.mark.parametrize(
    ("sizes", "most"), [({"dp": 2, "tp": 2}, 0.26), ({"pp": 2, "tp": 2}, 0.4)], ids=["dp", "pp"]
)
def test_matches_one_device_with_the_work_divided(kind, sizes, most):
    assert share_of_a_matching_run(sizes, kind) < most
