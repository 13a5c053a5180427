"""The held-out loss, from the plain model: it costs no second capture and no compilation."""

import torch
import torch.distributed as dist
from torch import nn

from meshwright.data.samples import Rows
from meshwright.train.inputs import to_batch
from meshwright.train.job import Place


@torch.no_grad()
def held_out_loss(model: nn.Module, rows: Rows, place: Place, device: torch.device) -> float:
    """The mean loss of `rows`. Every rank calls this with the whole model, and takes its share.

    The sum over ranks is taken on `device`.
    """
    home = next(model.parameters()).device
    total = torch.zeros((), dtype=torch.float64, device=device)
    was_training = model.training
    model.eval()
    for row in rows[place.rank :: place.world_size]:
        total += model(**to_batch(row[None], home)).loss.item()
    model.train(was_training)
    if place.world_size > 1:
        dist.all_reduce(total)
    return total.item() / len(rows)
