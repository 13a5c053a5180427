"""The training data of a DiT: a folder of latents and labels, read in PaddleMIX's order.

`Features` opens and checks such a folder, and `FeatureBatches` gives the batch of each step.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.data.cache import cached_listing
from meshwright.data.images.feature_layout import FeaturePaths, Manifest
from meshwright.data.samples import EVERY_ROW
from meshwright.errors import InputError
from meshwright.files import explaining_read_errors

Arrays = dict[str, NDArray[Any]]
"""float32 "latents" `[B, C, S, S]` and int64 "labels" `[B]`."""

_VAE_DOWNSCALE = 8
_CHECKED_AT_OPENING = 2048


def is_feature_folder(path: str | os.PathLike[str]) -> bool:
    return bool(FeaturePaths.all_in(Path(path)))


class Features:
    """The samples under `root` that a model of this sample shape and class count trains on.

    Opening checks every name, and up to 2048 evenly spaced samples. Any other sample is checked
    when it is read.

    Attributes:
        manifest: None for a folder that meshwright did not write.
        fingerprint: A hash of all names and of those samples. A copy of the folder has the same.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        shape: tuple[int, int, int],
        num_classes: int,
        resolution: int | None = None,
    ) -> None:
        self._shape, self._num_classes = tuple(shape), num_classes
        self.paths, self.manifest = _find(Path(root), shape, resolution)
        # One array of bytes takes a sixth of the memory of a million strings.
        folders = self.paths.features, self.paths.labels
        (names,) = cached_listing(folders, "names", lambda: [np.array(_paired_names(self.paths))])
        if self.manifest is not None:
            _check_manifest(self.manifest, self.paths, len(names), num_classes)
        self._names = names
        count = min(len(names), _CHECKED_AT_OPENING)
        digest = hashlib.sha256(b"\0".join(names.tolist()))
        for index in range(count):
            for array in self.read([index * len(names) // count]).values():
                digest.update(array.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._names)

    @property
    def in_pixel_space(self) -> bool:
        return self.paths.resolution == self._shape[1]

    def read(self, indices: Iterable[int]) -> Arrays:
        """Samples by their place among the names, sorted as strings: 0, 1, 10, 100, ..."""
        names = [os.fsdecode(self._names[index]) for index in indices]
        latents = [self._latent(self.paths.features / name) for name in names]
        labels = [self._label(self.paths.labels / name) for name in names]
        return {
            "latents": np.array(latents, np.float32).reshape(len(names), *self._shape),
            "labels": np.array(labels, np.int64),
        }

    def _latent(self, path: Path) -> NDArray[np.float32]:
        array = _load(path)
        if array.shape not in ((1, *self._shape), self._shape):
            raise InputError(
                f"{path} has shape {list(array.shape)}. With its in_channels and sample_size, the "
                f"model takes {[1, *self._shape]}."
            )
        if array.dtype.kind != "f":
            raise InputError(f"{path} holds {array.dtype}. Give float32.")
        with np.errstate(over="ignore"):
            latent = array.astype(np.float32).reshape(self._shape)
        if not np.isfinite(latent).all():
            raise InputError(f"{path} holds values that are not finite. Make it again.")
        return latent

    def _label(self, path: Path) -> int:
        array = _load(path)
        if array.size != 1 or array.dtype.kind not in "iu":
            raise InputError(
                f"{path} holds {array.dtype} of shape {list(array.shape)}. Give int64 of shape [1]."
            )
        if not 0 <= (label := array.item()) < self._num_classes:
            raise InputError(
                f"{path} holds the label {label}, but num_classes is {self._num_classes}, so "
                f"labels are 0 to {self._num_classes - 1}. Mend the file, or raise num_classes."
            )
        return label


class FeatureBatches:
    """The global batch of any step, as a function of the step alone.

    Epoch e is permuted by `RandomState(e)`, and its last incomplete batch is dropped. `among` has
    the samples to train on, and the default is all.
    """

    def __init__(
        self, features: Features, batch_size: int, among: NDArray[np.integer] | None = None
    ) -> None:
        self._among = np.arange(len(features)) if among is None else among
        count = len(self._among)
        if not 1 <= batch_size <= count:
            raise InputError(
                f"the batch size is {batch_size}, and {features.paths.features} holds "
                f"{count} samples to train on. Give a batch size from 1 to {count}."
            )
        self._features, self._batch_size = features, batch_size
        self._latest: dict[int, NDArray[np.integer]] = {}
        self.steps_per_epoch = count // batch_size

    def indices(self, step: int) -> NDArray[np.integer]:
        """The samples of `step`, which counts from 1."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if (order := self._latest.get(epoch)) is None:
            order = np.random.RandomState(epoch).permutation(self._among)
            self._latest = {epoch: order}
        return order[place * self._batch_size : (place + 1) * self._batch_size]

    def batch(self, step: int, rows: slice = EVERY_ROW) -> Arrays:
        return self._features.read(self.indices(step)[rows])


def _find(
    root: Path, shape: tuple[int, int, int], resolution: int | None
) -> tuple[FeaturePaths, Manifest | None]:
    """Pick the resolution R whose manifest has this shape. With no manifest, R is 8 S or S."""
    present = FeaturePaths.all_in(root)
    if not present:
        what = "holds no folder imagenet<R>_features" if root.exists() else "does not exist"
        raise InputError(f"{root} {what}. Give the folder that holds the features and the labels.")
    if resolution is not None:
        if (asked := FeaturePaths(root, resolution)) not in present:
            raise InputError(
                f"resolution is {resolution}, but there is no {asked.features}. Leave the key "
                "out, and it follows from the model."
            )
        present = [asked]
    manifests = {at: Manifest.read(at.manifest) for at in present if at.manifest.exists()}
    fitting = [at for at, manifest in manifests.items() if manifest.shape == tuple(shape)]
    if len(fitting) > 1:
        raise InputError(
            f"{fitting[0].features} and {fitting[1].features} both fit the model. Set the key "
            "resolution to choose one."
        )
    usual = [FeaturePaths(root, shape[1] * factor) for factor in (_VAE_DOWNSCALE, 1)]
    unlabelled = present if resolution else [at for at in usual if at in present]
    fitting += [at for at in unlabelled if at not in manifests]
    for at in fitting[:1] or present:
        if at.unfinished.exists() and not at.labels.exists():
            raise InputError(
                f"{at.unfinished} is of a preparation that has not ended. Run it again."
            )
    if not fitting:
        held = ", ".join(
            at.features.name + (f" of shape {list(manifests[at].shape)}" if at in manifests else "")
            for at in present
        )
        raise InputError(
            f"{root} holds {held}. With its in_channels and sample_size the model takes "
            f"{list(shape)}, as in {usual[0].features.name} or, for pixels, "
            f"{usual[1].features.name}. Change those keys, or prepare the data again."
        )
    return fitting[0], manifests.get(fitting[0])


def _paired_names(paths: FeaturePaths) -> list[bytes]:
    features, labels = _names(paths.features), _names(paths.labels)
    for lone, here, there in (
        (features - labels, paths.features, paths.labels),
        (labels - features, paths.labels, paths.features),
    ):
        if lone:
            more = f", nor have {len(lone) - 1} more" if len(lone) > 1 else ""
            raise InputError(
                f"{here / os.fsdecode(min(lone))} has no file of its name in {there}{more}. "
                "Features and labels pair by name: add the one, or remove the other."
            )
    if not features:
        raise InputError(f"{paths.features} is empty. Prepare the data again.")
    return sorted(features)


def _names(folder: Path) -> set[bytes]:
    with explaining_read_errors(folder):
        names = set(os.listdir(os.fsencode(folder)))
    if stray := [name for name in names if not name.endswith(b".npy") or name.startswith(b".")]:
        raise InputError(
            f"{folder / os.fsdecode(min(stray))} is a stray file: the folder is for one .npy file "
            "for each image. Remove it."
        )
    return names


def _check_manifest(manifest: Manifest, paths: FeaturePaths, count: int, num_classes: int) -> None:
    if count != manifest.count:
        raise InputError(
            f"{paths.features} holds {count} samples, but {paths.manifest} says {manifest.count}. "
            "Copy or prepare the data again, or mend its count if you changed the samples."
        )
    if len(manifest.classes) > num_classes:
        raise InputError(
            f"{paths.manifest} lists {len(manifest.classes)} classes, but num_classes is "
            f"{num_classes}. Raise num_classes."
        )


def _load(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the file.") from error
    except Exception as error:  # NumPy passes on whatever a damaged header raises in its parser
        raise InputError(
            f"{path} is damaged, or is not a plain NumPy array (no pickle is read). Make it again."
        ) from error
