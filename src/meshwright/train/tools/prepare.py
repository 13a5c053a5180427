"""`meshwright prepare`: it turns text into `.bin`/`.idx` files, and images into features."""

from collections.abc import Callable
from pathlib import Path

from meshwright.data.images.feature_layout import Manifest
from meshwright.data.images.feature_writer import write_features
from meshwright.data.text.documents import TextFiles
from meshwright.data.tokens.tokenizing import encode_pieces
from meshwright.data.tokens.writer import Totals, write_token_file
from meshwright.errors import InputError
from meshwright.models.dit.source import load_config
from meshwright.models.dit.vae import Vae
from meshwright.models.source import find_model
from meshwright.models.tokenizer import load_tokenizer, named_tokenizer
from meshwright.train.launch.devices import one_device
from meshwright.train.tasks.base import quiet_libraries


def prepare_tokens(
    text: TextFiles,
    prefix: Path,
    *,
    tokenizer: str | None,
    model: str,
    append_end: bool,
) -> Totals:
    """Tokenize `text` with `tokenizer`, or with that of `model` if none is given."""
    quiet_libraries()
    found = named_tokenizer(tokenizer) if tokenizer else load_tokenizer(find_model(model), None)
    if append_end and found.end_of_text is None:
        raise InputError("the tokenizer has no end-of-text token. Give --no-append-eos.")
    with text.with_progress("tokenizing") as pieces:
        return write_token_file(prefix, encode_pieces(pieces, found, append_end), found.size)


def prepare_images(
    images: Path,
    out: Path,
    *,
    model: str | None,
    vae: str | None,
    resolution: int | None,
    channels: int | None,
    progress: Callable[[int, int], None],
) -> Manifest:
    """With no `vae`, the pixels are kept. What is not given follows from the `model`."""
    config = load_config(model) if model else None
    encoder = Vae(vae, one_device("auto")) if vae else None
    downscale = encoder.downscale if encoder else 1
    resolution = resolution or (config.sample_size * downscale if config else None)
    if resolution is None:
        raise InputError("the size of the images is not given. Add --resolution N, or --model.")
    if encoder is not None:
        channels = channels or encoder.image_channels
    elif config is not None and config.in_channels in (1, 3):
        channels = channels or config.in_channels
    channels, side = channels or 3, resolution // downscale
    shape = (encoder.latent_channels if encoder else channels, side, side)
    if config is not None and shape != config.sample_shape:
        raise InputError(
            f"the samples would have the shape {list(shape)}, and {model} takes "
            f"{list(config.sample_shape)}. Give the --vae and --resolution that it is made for."
        )
    if vae is not None and Path(vae).exists():
        vae = str(Path(vae).absolute())
    encode = encoder.encode if encoder else None
    return write_features(
        images, out, resolution, channels=channels, encode=encode, vae=vae, progress=progress
    )
