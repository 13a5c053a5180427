"""Hooks on parameters, and references to them that the model keeps, in a dynamic run."""

import pytest
import torch
from support.compare import check
from support.small import Mlp, mse, vectors

LAYOUTS = pytest.mark.parametrize(
    ("sizes", "options"),
    [({"dp": 2, "tp": 2}, {}), ({"pp": 2, "dp": 2}, {"micro_batches": 2, "sharding_stage": 3})],
)


@LAYOUTS
@pytest.mark.filterwarnings("ignore:.*couples the rows")
def test_a_hook_sees_the_whole_gradient(sizes, options):
    def make_model():
        model = Mlp()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model.blocks[0].up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return model

    check(sizes, make_model, vectors(), loss_fn=mse, mode="dynamic", **options)


@LAYOUTS
def test_parameters_in_a_list_are_whole_and_get_their_gradients(sizes, options):
    def make_model():
        model = Mlp()
        model.decayed = [block.up.weight for block in model.blocks]
        return model

    def forward(model, batch):
        return (
            mse(model(*batch), batch) + torch.stack([w.square().sum() for w in model.decayed]).sum()
        )

    check(sizes, make_model, vectors(), forward_fn=forward, mode="dynamic", **options)
