"""A small LLaVA learns to say how bright its images are, on rows with none, one or two of them.

    torchrun --nproc-per-node 2 examples/vision_language.py

A pretrained model and its processor's batches go to `distribute` in the same way.
"""

import torch
from transformers import LlavaConfig, LlavaForConditionalGeneration

import meshwright as mw

START, IMAGE, DARK, BRIGHT, TOKENS_OF_AN_IMAGE = 1, 2, 3, 4, 4
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def llava():
    torch.manual_seed(0)
    common = SIZES | {"num_attention_heads": 4}
    tower = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    config = LlavaConfig(
        vision_config=tower | common,
        text_config={"model_type": "llama", "vocab_size": 8, **common},
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    return LlavaForConditionalGeneration(config)


def batch_of(step, rows=8):
    """Each image is followed by the word for it. Every rank makes the same batch."""
    generator = torch.Generator().manual_seed(step)
    ids, images = torch.zeros(rows, 2 * TOKENS_OF_AN_IMAGE + 3, dtype=torch.int64), []
    for row in range(rows):
        tokens = [START]
        for is_bright in torch.randint(2, ((row + step) % 3,), generator=generator).tolist():
            images.append(torch.randn(3, 16, 16, generator=generator) + 2 * is_bright - 1)
            tokens += [*[IMAGE] * TOKENS_OF_AN_IMAGE, BRIGHT if is_bright else DARK]
        ids[row, : len(tokens)] = torch.tensor(tokens)
    labels = ids.masked_fill(ids < DARK, -100)
    text = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    return text | {"pixel_values": torch.stack(images)}


def main():
    mesh, model = mw.init_mesh(tp=2), llava()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    run = mw.distribute(model, optimizer, batch_of(0), mesh, strategy=mw.Strategy(compile=False))
    for step in range(30):
        loss = run(batch_of(step))
        if mesh.is_main and step % 5 == 4:
            print(f"step {step + 1}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
