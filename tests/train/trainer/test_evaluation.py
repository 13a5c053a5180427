"""The loss of a held-out split is the mean over all of its labels, however it is batched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.errors import InputError
from meshwright.job.simulator import simulate
from meshwright.train.tasks.base import HeldOut
from meshwright.train.tasks.local_rows import LocalRows
from meshwright.train.trainer.evaluation import held_out_loss

COUNTED = [4, 1, 0, 0, 2, 3, 1]


def masked_loss(model, batch):
    return F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


@pytest.mark.parametrize("batch_size", [2, 7])
def test_with_masked_labels_it_does_not_depend_on_the_batch_size(batch_size):
    random = torch.Generator().manual_seed(0)
    table = torch.randn(9, 9, generator=random)
    ids, labels = torch.randint(9, (2, len(COUNTED), 4), generator=random)
    labels[torch.arange(4) >= torch.tensor(COUNTED)[:, None]] = -100

    def read(at):
        return {"ids": ids[at], "labels": labels[at]}

    def script(mesh):
        model, strategy = nn.Embedding.from_pretrained(table.clone()), mw.Strategy(compile=False)
        example = read(slice(batch_size))
        run = mw.distribute(model, None, example, mesh, forward_fn=masked_loss, strategy=strategy)
        samples = HeldOut(len(COUNTED), read, LocalRows(mesh.grid, mesh.rank), COUNTED)
        return held_out_loss(run, mesh.transport, samples, batch_size, lambda: None)["loss"]

    expected = masked_loss(table.__getitem__, read(slice(None))).item()
    assert simulate({"dp": 2}, script) == pytest.approx([expected] * 2, rel=1e-6)


def test_a_split_in_which_nothing_counts_is_refused():
    with pytest.raises(InputError, match="nothing in the held-out samples counts"):
        HeldOut(2, dict, weights=[0, 0])
