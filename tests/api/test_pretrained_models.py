"""Other kinds of model, from their real weights, against one device."""

import pytest
import torch
import transformers
from support.compare import assert_same_run, on_mesh, on_one_device

import meshwright as mw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")]
BOTH = {"dp": 2, "tp": 2}
TEXTS = ["One model, many devices.", "It is the same run.", "Rows differ in length, so pad.", "Yes"]


def text(name):
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    )
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def images(side):
    pixels = torch.randn(4, 3, side, side, generator=torch.Generator().manual_seed(0))
    return lambda _: {"pixel_values": pixels, "labels": torch.tensor([3, 1, 4, 999])}


def gentle(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


CASES = {
    "google-bert/bert-base-uncased": ("MaskedLM", text, BOTH),
    "google-t5/t5-small": ("Seq2SeqLM", text, BOTH),
    "google/vit-base-patch16-224": ("ImageClassification", images(224), BOTH),
    "microsoft/resnet-50": ("ImageClassification", images(64), {"dp": 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_one_device(workers, name):
    kind, make_batch, sizes = CASES[name]
    has_batch_norm = "tp" not in sizes
    # On one device too, fifty batch norms or T5's unscaled attention magnify fp32's rounding.
    dtype = torch.float64 if has_batch_norm or kind == "Seq2SeqLM" else torch.float32
    batch = make_batch(name)
    batches = [{key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}]

    def make_model():
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=dtype)
        return model.train(has_batch_norm)  # the others would draw dropout masks

    def script():
        mesh = mw.init_mesh(**sizes)

        def held(run):
            return sum(weight.numel() for weight in run._updater.handles.values())

        record = on_mesh(mesh, make_model, batches, gentle, look=held)
        expected = on_one_device(make_model, batches, gentle)
        # Torch's fp32 norm of 20 million elements is itself off by more than the tolerance.
        norms = [gradient.double().norm() for gradient in expected.gradients[0].values()]
        expected.norms = [torch.stack(norms).norm().item()]
        assert_same_run([record], expected, 1e-4)
        return record.seen

    whole = sum(weight.numel() for weight in make_model().parameters())
    assert max(workers(2 * sizes.get("tp", 1)).run(script)) <= 1.05 * whole / sizes.get("tp", 1)
