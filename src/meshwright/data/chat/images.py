"""The images of conversations: files beside the data, data URLs, or bytes in a table."""

import base64
import io
from pathlib import Path
from typing import Any

from meshwright.data.chat.messages import RowError
from meshwright.extras import import_extra

_INLINE = "data:"


def locate(image: Any, folder: Path) -> str:
    """An absolute path or a data URL. A relative path begins at the data file's `folder`."""
    if isinstance(image, dict):  # as `datasets` stores an image
        image = image.get("bytes") or image.get("path")
    if isinstance(image, bytes):
        return f"{_INLINE};base64,{base64.b64encode(image).decode()}"
    if not isinstance(image, str):
        raise RowError("has an image that is neither a path nor bytes. Give the path of a file.")
    if image.startswith(("http://", "https://")):
        raise RowError(f"has the image {image[:80]}. Download it, and give the path of the file.")
    path = Path(image.removeprefix("file://")).expanduser()
    return image if image.startswith(_INLINE) else str((folder / path).absolute())


def is_file(location: str) -> bool:
    return not location.startswith(_INLINE)


def open_image(location: str) -> Any:
    """In RGB, and upright by its EXIF data."""
    pillow = import_extra("PIL.Image", "data with images", "images")
    from PIL.ImageOps import exif_transpose

    try:
        inline = None if is_file(location) else base64.b64decode(location.partition(",")[2])
        with pillow.open(location if inline is None else io.BytesIO(inline)) as image:
            return exif_transpose(image).convert("RGB")
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        name = location if is_file(location) else "in the row"
        cause = getattr(error, "strerror", None) or "it is damaged, or no image"
        raise RowError(
            f"has an image, {name}, that cannot be read ({cause}). Replace it."
        ) from None
