"""Shrunk vision-language and sequence-to-sequence models of transformers, and batches for them.

No processor is at hand, so a batch's form is found by trying those that architectures share.
"""

import inspect
from contextlib import suppress

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from support.zoo import VOCABULARY, built, shrunk, token_batch

SIDE, PATCH = 16, 4
IMAGE = VOCABULARY - 2
_SIZES = {
    64: "out_hidden_size projection_dim projector_hidden_size text_hidden_size output_dim "
    "encoder_hidden_size vision_output_dim projector_input_dim projector_output_dim "
    "projection_hidden_size adapter_out_dim vision_hidden_size image_text_hidden_size",
    176: "mlp_dim projection_intermediate_size merged_hidden_size alignment_intermediate_size",
    SIDE: "image_size num_position_embeddings d_kv resampler_head_dim",
    PATCH: "patch_size mm_tokens_per_image num_query_tokens resampler_n_latents resampler_n_heads "
    "pos_emb_height pos_emb_width",
    2: "depth resampler_depth",
}
_KEYS = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_LAYERS = {
    **dict.fromkeys(("fullatt_block_indexes", "global_attn_indexes"), (1,)),
    **dict.fromkeys(("deepstack_visual_indexes", "intermediate_layers_indices"), (0,)),
    "cross_attention_layers": (1,),
    "image_grid_pinpoints": ([SIDE, SIDE],),
}


def _shrunk_too(values, found, special):
    """Adds to `found` what towers need, and special tokens that the small vocabulary has."""
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(found.get(key), dict):
            _shrunk_too(value, found[key], special)
        elif key in ("image_token_id", "image_token_index"):
            found[key] = IMAGE
        elif type(value) is int and key.endswith(("_id", "_token_index")) and value >= VOCABULARY:
            found[key] = (
                found[key]
                if found.get(key, value) != value
                else special.setdefault(value, IMAGE - 1 - len(special))
            )
        elif type(value) is int and key in _KEYS:
            found[key] = _KEYS[key]
        elif isinstance(value, list | tuple) and key in ("image_size", "patch_size"):
            found[key] = [_KEYS[key]] * len(value)
        elif isinstance(value, list | tuple) and key in _LAYERS:
            found[key] = list(_LAYERS[key])
        elif isinstance(value, list | tuple) and key == "vision_feature_layer":
            found[key] = [1, 2]
        elif key == "window_size" and "spatial_merge_size" in values:
            found[key] = 2 * PATCH
        elif key == "rope_parameters" and isinstance(value, dict) and "mrope_section" in value:
            found[key] = value | {"mrope_section": _sections(value)}
    text = found.get("text_config") or {}
    if "spatial_merge_size" in (values.get("vision_config") or {}):
        rope = text.get("rope_parameters") or {}
        if "rope_theta" in rope:
            text["rope_parameters"] = rope | {"mrope_section": _sections(rope)}


def _sections(rope):
    half = int(8 * (rope.get("partial_rotary_factor") or 1))
    return [half - 2 * (half // 3), half // 3, half // 3]


def _config(architecture):
    values = AutoConfig.for_model(architecture).to_dict()
    changes = shrunk(values)
    _shrunk_too(values, changes, {})
    return AutoConfig.for_model(architecture, **changes)


def vision_language_model(architecture, frozen_tower=False):
    model = built(_config(architecture), 0, AutoModelForImageTextToText)
    if frozen_tower:
        model.get_encoder("image").requires_grad_(False)
    return model


def sequence_to_sequence_model(architecture):
    config = _config(architecture)
    config.decoder_start_token_id = 1
    return built(config, 0, AutoModelForSeq2SeqLM)


def sequence_batch():
    return token_batch(4, 16, padded=True) | {
        "labels": token_batch(4, 12, 1, ragged=True)["labels"]
    }


def _image_forms(count, vision):
    """The ways in which processors hand over `count` square images."""
    generator, grid = torch.Generator().manual_seed(count), SIDE // PATCH

    def pixels(*shape):
        return torch.randn(count, *shape, generator=generator)

    def each(*numbers):
        return torch.tensor([numbers] * count)

    frames = getattr(vision, "temporal_patch_size", None) or 1
    sizes, grids = {"image_sizes": each(SIDE, SIDE)}, {"image_grid_thw": each(1, grid, grid)}
    yield {"pixel_values": pixels(3, SIDE, SIDE)}
    yield {"pixel_values": pixels(3, SIDE, SIDE), **sizes}
    for width in (frames * 3 * PATCH**2,), (3 * PATCH**2,), (3, PATCH, PATCH):
        patches = {"pixel_values": pixels(grid**2, *width).flatten(0, 1), **grids}
        yield patches
        yield patches | {"image_merge_sizes": each(2).flatten()}
    yield {"pixel_values": pixels(2, 3, SIDE, SIDE), **sizes}
    yield {"pixel_values": pixels(1, 3, SIDE, SIDE)}
    yield {
        "pixel_values": pixels(grid**2, 3 * PATCH**2),
        "spatial_shapes": each(grid, grid),
        "pixel_attention_mask": torch.ones(count, grid**2, dtype=torch.int64),
    }


def _with_images(model, counts, images, tokens):
    """Each row begins with its images. `tokens` is how many places an image takes."""
    batch = token_batch(len(counts), max(counts) * (tokens + 1) + 12, padded=True, vocabulary=200)
    ids = batch["input_ids"]
    for row, count in enumerate(counts):
        end = count * (tokens + 1)
        ids[row, :end] = torch.tensor([5, *[IMAGE] * tokens] * count)
        batch["attention_mask"][row, : end + 2] = 1
    batch["labels"] = ids.masked_fill((ids == IMAGE) | (batch["attention_mask"] == 0), -100)
    taken = inspect.signature(model.forward).parameters
    kinds = [name for name in ("mm_token_type_ids", "token_type_ids") if name in taken][:1]
    if "qformer_input_ids" in taken:
        batch["qformer_input_ids"] = ids[:, -4:].clamp_max(199)
    return batch | images | dict.fromkeys(kinds, (ids == IMAGE).long())


def image_batch(model, counts):
    """A batch in which row i has `counts[i]` images, and whose loss depends on them."""
    if not sum(counts):
        return _with_images(model, counts, {}, 0)
    causes = {}
    for images in _image_forms(sum(counts), getattr(model.config, "vision_config", None)):
        for tokens in _token_counts(model, images, sum(counts)):
            batch = _with_images(model, counts, images, tokens)
            try:
                with torch.no_grad():
                    other = batch | {"pixel_values": -batch["pixel_values"]}
                    if model(**batch).loss != model(**other).loss:
                        return batch
            except Exception as error:
                causes[repr(error)] = None
    raise ValueError(f"it takes none of the forms of images: {list(causes)}")


def _token_counts(model, images, count):
    """A model that attends to its images has no places for them."""
    with suppress(Exception), torch.no_grad():
        features = model.get_image_features(**images).pooler_output
        features = [features] if torch.is_tensor(features) else features
        yield sum(each.numel() // each.shape[-1] for each in features) // count
    yield from (4, 16, 0)
