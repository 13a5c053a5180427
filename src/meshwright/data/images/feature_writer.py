"""Turns a folder of images into a feature folder, as `meshwright prepare` does for a DiT."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meshwright.data.images.feature_layout import FeaturePaths, Manifest
from meshwright.data.images.image_folder import ImageFolder, list_images, read_image
from meshwright.data.locks import try_lock
from meshwright.errors import InputError

Encoder = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""From images `[B, channels, R, R]` with values from -1 to 1, to latents `[B, C, S, S]`."""


def write_features(
    images: str | os.PathLike[str],
    out: str | os.PathLike[str],
    resolution: int,
    *,
    channels: int = 3,
    encode: Encoder | None = None,
    vae: str | None = None,
    batch_size: int = 16,
    progress: Callable[[int, int], None] | None = None,
) -> Manifest:
    """Write one pair of files for each image. They get their final place only when all exist.

    Args:
        images: A folder with one sub-folder for each class.
        out: The feature folder. It may hold other resolutions already.
        channels: 3 reads the images as RGB, 1 as grey.
        encode: None keeps the pixels.
        vae: The name of what `encode` runs, for the manifest.
        progress: Called with the images done, and all images.
    """
    for name, number in (("resolution", resolution), ("batch_size", batch_size)):
        if number < 1:
            raise InputError(f"{name} is {number}. Give a whole number from 1.")
    if channels not in (1, 3):
        raise InputError(f"channels is {channels}. Give 3 for RGB, or 1 for grey.")
    if vae is not None and encode is None:
        raise InputError(f"vae names {vae}, but there is no encode to run it. Give both.")
    if Path(out).resolve().is_relative_to(Path(images).resolve()):
        raise InputError(f"{out} would be taken for a class of {images}. Write outside it.")
    folder, final = list_images(Path(images)), FeaturePaths(Path(out), resolution)
    count = len(folder.files)
    with _staged(final) as staged:
        for start in range(0, count, batch_size):
            numbers = range(start, min(start + batch_size, count))
            rows = np.stack([read_image(folder.files[n][0], resolution, channels) for n in numbers])
            latents = rows if encode is None else np.asarray(encode(rows), np.float32)
            _save(staged, folder, numbers, latents)
            if progress is not None:
                progress(numbers.stop, count)
        shape = (latents.shape[1], latents.shape[2], latents.shape[3])
        manifest = Manifest(
            "pixel" if encode is None else "latent", vae, resolution, shape, count, folder.classes
        )
        staged.manifest.write_text(manifest.to_json(), encoding="utf-8")
    return manifest


def _save(
    paths: FeaturePaths, folder: ImageFolder, numbers: range, latents: NDArray[np.float32]
) -> None:
    if latents.ndim != 4 or len(latents) != len(numbers) or latents.shape[2] != latents.shape[3]:
        raise InputError(
            f"encode gave shape {list(latents.shape)}. It must give [{len(numbers)}, C, S, S]."
        )
    for number, latent in zip(numbers, latents):
        path, label = folder.files[number]
        if not np.isfinite(latent).all():
            raise InputError(f"the latent of {path} is not finite. Check the VAE's weights.")
        np.save(paths.features / f"{number}.npy", np.ascontiguousarray(latent[None]))
        np.save(paths.labels / f"{number}.npy", np.array([label], np.int64))


@contextmanager
def _staged(final: FeaturePaths) -> Iterator[FeaturePaths]:
    """Empty folders to write in. The labels move out last, and no reader goes on without them."""
    staged = FeaturePaths(final.unfinished, final.resolution)
    try:
        final.root.mkdir(parents=True, exist_ok=True)
        with _only_writer(final.root):
            if staged.labels.exists() and not final.labels.exists():  # an earlier run was cut short
                for moved, origin in _moves(final, staged)[:2]:
                    if moved.exists() and not origin.exists():
                        moved.rename(origin)
            if taken := [path for path, _ in _moves(final, staged) if path.exists()]:
                raise InputError(
                    f"{taken[-1]} exists already. Remove that resolution's features, labels and "
                    "manifest, or write to another folder."
                )
            if staged.root.exists():
                shutil.rmtree(staged.root)
            staged.features.mkdir(parents=True)
            staged.labels.mkdir()
            yield staged
            for source, target in _moves(staged, final):
                source.rename(target)
            staged.root.rmdir()
    except OSError as error:
        raise InputError(
            f"cannot write in {final.root}: {error.strerror or error}. Check the path and the disk."
        ) from error


def _moves(source: FeaturePaths, target: FeaturePaths) -> list[tuple[Path, Path]]:
    return [(getattr(source, n), getattr(target, n)) for n in ("manifest", "features", "labels")]


@contextmanager
def _only_writer(root: Path) -> Iterator[None]:
    descriptor = os.open(root, os.O_RDONLY)
    try:
        if not try_lock(descriptor):
            raise InputError(f"another process is writing in {root}. Wait for it.")
        yield
    finally:
        os.close(descriptor)
