"""Models that are not causal transformers, on a mesh and against one device."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import check
from support.zoo import VOCABULARY, tiny_model, token_batch
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
MESH = {"dp": 2, "tp": 2}


class Tagger(nn.Module):
    def __init__(self, make_body):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.body = make_body()

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        if isinstance(self.body, nn.RNNBase):
            x = self.body(x)[0]
        else:
            x = self.body(x, src_key_padding_mask=attention_mask == 0)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


BODIES = {
    "encoder": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True), 1
    ),
    "lstm": lambda: nn.LSTM(16, 8, batch_first=True, bidirectional=True),
}


@pytest.mark.parametrize("body", BODIES)
def test_torchs_own_sequence_layers(body):
    check(MESH, lambda: Tagger(BODIES[body]), [token_batch(length=3, padded=True)])


def test_batch_norm_that_trains_or_is_frozen_and_group_norm():
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.Conv2d(8, 8, 1), nn.GroupNorm(4, 8), nn.SiLU(), nn.BatchNorm2d(8).eval()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
        )

    images = torch.randn(2, 5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    batches = [(x,) for x in images]
    check(MESH, make_model, batches, loss_fn=lambda output, _: output.square().mean())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_its_layers(reentrant):
    def make_model():
        model = tiny_model(use_cache=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check({"pp": 2, "tp": 2}, make_model, [token_batch()], micro_batches=2)
