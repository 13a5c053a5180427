"""Lists and decodes images that lie in a sub-folder for each class, as in `ImageFolder`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import InputError
from meshwright.extras import diffusion_extra
from meshwright.files import explaining_read_errors

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
_LAYOUT = "Give a folder with one sub-folder of images for each class."


@dataclass(frozen=True)
class ImageFolder:
    """Classes are numbered in the order of their names as strings, as torchvision does it."""

    classes: tuple[str, ...]
    files: tuple[tuple[Path, int], ...]


def list_images(root: Path) -> ImageFolder:
    """Hidden files and file managers' own are passed over. Any other file must be an image."""
    suffixes = diffusion_extra("PIL.Image", "reading images").registered_extensions()
    entries = _entries(root)
    classes = [entry for entry in entries if entry.is_dir()]
    if not classes:
        raise InputError(f"{root} has no sub-folder. {_LAYOUT}")
    for entry in entries:
        if entry.suffix.lower() in suffixes and not entry.is_dir():
            raise InputError(f"{entry} is in no class. {_LAYOUT}")
    files: list[tuple[Path, int]] = []
    for label, folder in enumerate(classes):
        found = _files_under(folder)
        if not found:
            raise InputError(f"the class {folder} has no images. Add some, or remove it.")
        if stray := [path for path in found if path.suffix.lower() not in suffixes]:
            raise InputError(f"{stray[0]} is a stray file, and no image by its name. Remove it.")
        files += [(path, label) for path in found]
    return ImageFolder(tuple(folder.name for folder in classes), tuple(files))


def read_image(path: Path, resolution: int, channels: int) -> NDArray[np.float32]:
    """The largest centred square, upright and resized: `[channels, R, R]`, from -1 to 1."""
    pillow = diffusion_extra("PIL.Image", "reading images")
    upright = diffusion_extra("PIL.ImageOps", "reading images").exif_transpose
    try:
        with pillow.open(path) as opened:
            image = _in_eight_bits(upright(opened), pillow).convert("L" if channels == 1 else "RGB")
    except Exception as error:  # pillow's decoders raise types that share no base
        cause = getattr(error, "strerror", None) or str(error).split(" '/")[0].rstrip(".")
        raise InputError(f"cannot read the image {path}: {cause}. Mend or remove it.") from error
    side = min(image.size)
    left, top = ((length - side) // 2 for length in image.size)
    square = image.crop((left, top, left + side, top + side))
    pixels = np.asarray(square.resize((resolution, resolution), pillow.Resampling.BICUBIC))
    return np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.float32) / 127.5 - 1


def _in_eight_bits(image: Any, pillow: Any) -> Any:
    """Pillow's own conversion clips wider pixels, and shows what lies under transparent ones."""
    if image.mode.startswith("I;16"):
        return pillow.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, whose range is unknown")
    if image.has_transparency_data:
        return pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image


def _files_under(folder: Path) -> list[Path]:
    nested = (_files_under(entry) if entry.is_dir() else [entry] for entry in _entries(folder))
    return [path for paths in nested for path in paths]


def _entries(folder: Path) -> list[Path]:
    with explaining_read_errors(folder, _LAYOUT):
        names = sorted(os.listdir(folder))
    return [folder / n for n in names if not n.startswith(".") and n.lower() not in _LITTER]
