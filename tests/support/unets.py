"""diffusers' UNets, and batches for them."""

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel, UNet2DModel

_TWO_LEVELS = {"sample_size": 8, "block_out_channels": (16, 32), "norm_num_groups": 4}
UNETS = {
    "plain": lambda **changes: UNet2DModel(
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **_TWO_LEVELS | {"in_channels": 4, "out_channels": 4} | changes,
    ),
    "conditional": lambda **changes: UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        **_TWO_LEVELS | {"cross_attention_dim": 16, "attention_head_dim": 4} | changes,
    ),
}


def tiny_unet(kind, **changes):
    torch.manual_seed(0)
    return UNETS[kind](**changes)


def noisy_batch(model, rows=4, seed=0, tokens=6):
    generator, config = torch.Generator().manual_seed(seed), model.config
    shape = (rows, config.in_channels, config.sample_size, config.sample_size)
    batch = {
        "sample": torch.randn(shape, generator=generator),
        "timestep": torch.randint(1000, (rows,), generator=generator),
        "noise": torch.randn(shape, generator=generator),
    }
    if "cross_attention_dim" in config:
        text = (rows, tokens, config.cross_attention_dim)
        batch["encoder_hidden_states"] = torch.randn(text, generator=generator)
    return batch


DENOISING = {
    "forward_fn": lambda model, batch: model(**{k: v for k, v in batch.items() if k != "noise"}),
    "loss_fn": lambda output, batch: F.mse_loss(output.sample, batch["noise"]),
}
