import shutil
from pathlib import Path

import numpy as np
import pytest

from meshwright.data import features as reader
from meshwright.data.features import FeatureBatches, Features, is_feature_folder
from meshwright.data.images.feature_writer import write_features
from meshwright.errors import InputError

SHAPE = (4, 2, 2)


@pytest.fixture
def root(tmp_path):
    """As fast-DiT's extractor leaves it. Sample n is filled with n, and has the label n % 5."""
    for kind in ("features", "labels"):
        (tmp_path / "data" / f"imagenet16_{kind}").mkdir(parents=True)
    for n in range(13):
        np.save(tmp_path / f"data/imagenet16_features/{n}.npy", np.full((1, *SHAPE), n, "float32"))
        np.save(tmp_path / f"data/imagenet16_labels/{n}.npy", np.array([n % 5]))
    return tmp_path / "data"


def test_any_step_has_its_batch_of_upstreams_order(root):
    by_string = np.array([0, 1, 10, 11, 12, 2, 3, 4, 5, 6, 7, 8, 9])
    epochs = [by_string[np.random.RandomState(e).permutation(13)[:12]] for e in range(3)]
    expected = np.concatenate(epochs).reshape(9, 4)
    features = Features(root, SHAPE, 5)
    assert is_feature_folder(root) and not features.in_pixel_space
    batches = FeatureBatches(features, 4)
    for step in (9, 1, 4, 3, 7, 2):
        batch = batches.batch(step)
        assert batch["latents"].shape == (4, *SHAPE) and batch["latents"].dtype == np.float32
        assert batch["latents"][:, 0, 0, 0].tolist() == expected[step - 1].tolist()
        assert batch["labels"].tolist() == (expected[step - 1] % 5).tolist()
    with pytest.raises(InputError, match="batch size from 1 to 13"):
        FeatureBatches(features, 14)


def test_the_fingerprint_follows_the_content_and_not_the_place(root, tmp_path):
    before = Features(root, SHAPE, 5).fingerprint
    assert Features(shutil.copytree(root, tmp_path / "copy"), SHAPE, 9).fingerprint == before
    np.save(root / "imagenet16_labels/7.npy", np.array([0]))
    assert Features(root, SHAPE, 5).fingerprint != before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("features/13.npy", np.zeros((1, *SHAPE)), "no file of its name in .*labels"),
        ("labels/03.npy", np.array([3]), "no file of its name in .*features"),
        ("labels/.DS_Store", b"", "stray file"),
        ("features/notes.txt", b"", "stray file"),
        ("features/3.npy", np.zeros((1, 2, 2, 4)), r"shape \[1, 2, 2, 4\]"),
        ("features/3.npy", np.zeros((1, *SHAPE), "uint8"), "holds uint8"),
        ("features/3.npy", np.full((1, *SHAPE), np.nan), "not finite"),
        ("features/3.npy", np.full((1, *SHAPE), 1e300), "not finite"),
        ("features/3.npy", b"", "damaged"),
        ("features/3.npy", np.array([{}]), "no pickle"),
        ("labels/3.npy", np.array([5]), "label 5, but num_classes is 5"),
        ("labels/3.npy", np.array([-1]), "label -1"),
        ("labels/3.npy", np.array([1.5]), "holds float64"),
        ("labels/3.npy", np.array([1, 2]), r"shape \[2\]"),
    ],
)
def test_a_bad_file_is_named(root, name, content, message):
    path = root / f"imagenet16_{name}"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InputError, match=f"imagenet16_{name} .*{message}"):
        Features(root, SHAPE, 5)


def test_a_sample_that_opening_passed_over_is_checked_when_read(root, monkeypatch):
    monkeypatch.setattr(reader, "_CHECKED_AT_OPENING", 1)
    np.save(root / "imagenet16_labels/9.npy", np.array([5]))
    features = Features(root, SHAPE, 5)
    with pytest.raises(InputError, match=r"9\.npy holds the label 5"):
        features.read([12])


def test_the_folder_must_fit_the_model(root):
    with pytest.raises(InputError, match=r"holds imagenet16_features.*imagenet256_features"):
        Features(root, (4, 32, 32), 5)
    with pytest.raises(InputError, match="holds no folder imagenet<R>_features"):
        Features(root / "imagenet16_features", SHAPE, 5)
    for kind in ("features", "labels"):
        (root / f"imagenet16_{kind}").rename(root / f"imagenet2_{kind}")
    assert Features(root, SHAPE, 5).in_pixel_space


@pytest.fixture
def pillow():
    return pytest.importorskip("PIL.Image")


@pytest.fixture
def images(tmp_path, pillow):
    """Each image's centred square is one grey: 51 for the first, then 102, 153 and 204."""
    folder = tmp_path / "images"
    for name in ("cat", "dog/young"):
        (folder / name).mkdir(parents=True)
    wide = pillow.new("RGB", (12, 6))
    wide.paste((51, 51, 51), (3, 0, 9, 6))
    wide.save(folder / "cat/a.png")
    pillow.new("L", (3, 7), 102).save(folder / "cat/b.BMP")
    pillow.fromarray(np.full((4, 4), 153 * 257, "uint16")).save(folder / "dog/c.png")
    pillow.new("RGBA", (4, 4), (0, 0, 0, 51)).save(folder / "dog/young/d.png")
    (folder / "dog/.DS_Store").touch()
    (folder / "README.md").touch()
    return folder


@pytest.mark.parametrize("channels", [1, 3])
def test_images_are_cropped_resized_and_read_back(images, tmp_path, channels):
    seen, out = [], tmp_path / "out"
    write_features(
        images, out, 4, channels=channels, batch_size=3, progress=lambda *a: seen.append(a)
    )
    write_features(images, out, 32, channels=channels)
    features = Features(out, (channels, 4, 4), 2)
    batch = features.read(range(4))
    greys = np.array([-0.6, -0.2, 0.2, 0.6]).reshape(4, 1, 1, 1)
    np.testing.assert_allclose(batch["latents"], np.tile(greys, (channels, 4, 4)), atol=1e-6)
    assert batch["labels"].tolist() == [0, 0, 1, 1] and seen == [(3, 4), (4, 4)]
    assert features.in_pixel_space and features.manifest.classes == ("cat", "dog")
    assert np.load(out / "imagenet4_features/3.npy").shape == (1, channels, 4, 4)


def test_the_manifest_guards_the_folder(images, tmp_path):
    out = tmp_path / "out"
    write_features(images, out, 4)
    with pytest.raises(InputError, match="exists already"):
        write_features(images, out, 4)
    with pytest.raises(InputError, match="2 classes, but num_classes is 1"):
        Features(out, (3, 4, 4), 1)
    with pytest.raises(InputError, match=r"of shape \[3, 4, 4\].*in_channels"):
        Features(out, (1, 4, 4), 2)
    for kind in ("features", "labels"):
        (out / f"imagenet4_{kind}/3.npy").unlink()
    with pytest.raises(InputError, match=r"holds 3 samples, but .* says 4"):
        Features(out, (3, 4, 4), 2)
    manifest = out / "imagenet4.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match="has version 2"):
        Features(out, (3, 4, 4), 2)


@pytest.mark.parametrize("moment", range(5))
def test_a_run_that_is_cut_short_never_looks_whole(images, tmp_path, monkeypatch, moment):
    moments, rename, out = iter(range(5)), Path.rename, tmp_path / "out"

    def stop(*_):
        if next(moments) == moment:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", lambda *paths: stop() or rename(*paths))
        write_features(images, out, 4, batch_size=2, progress=stop)
    with pytest.raises(InputError, match="has not ended"):
        Features(out, (3, 4, 4), 2)
    write_features(images, out, 4)
    assert len(Features(out, (3, 4, 4), 2)) == 4 and len(list(out.iterdir())) == 3


def test_two_writers_do_not_mix_their_files(images, tmp_path):
    with pytest.raises(InputError, match="another process"):
        write_features(images, tmp_path, 4, progress=lambda *_: write_features(images, tmp_path, 4))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cat/broken.jpg", "cannot read the image .*broken.jpg"),
        ("cat/notes.txt", "notes.txt is a stray file"),
        ("loose.png", "loose.png is in no class"),
        ("bird/.keep", "bird has no images"),
    ],
)
def test_a_bad_image_folder_names_the_file(images, tmp_path, name, message):
    (images / name).parent.mkdir(exist_ok=True)
    (images / name).write_text("no picture")
    with pytest.raises(InputError, match=message):
        write_features(images, tmp_path / "out", 4)


def test_a_latent_that_is_not_finite_names_its_image(images, tmp_path):
    with pytest.raises(InputError, match=r"c\.png is not finite"):
        write_features(images, tmp_path / "out", 4, encode=lambda x: np.where(x > 0, np.inf, x))
