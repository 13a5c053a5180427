"""Train a small DiT on scikit-learn's digits, and let a classifier judge what it draws.

    python examples/digits/run.py OUT_DIR [options of `meshwright train`]

It needs scikit-learn and meshwright's diffusion extra. The digits are E. Alpaydin and C. Kaynak's
"Optical Recognition of Handwritten Digits", from the UCI repository, under CC BY 4.0.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC


def meshwright(*arguments):
    subprocess.run([sys.executable, "-m", "meshwright", *map(str, arguments)], check=True)


def main(out, *options):
    out, digits = Path(out), load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    images, features, run = out / "images", out / "features", out / "run"
    if not features.exists():
        for number, (image, label) in enumerate(zip(pixels, digits.target)):
            (images / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(images / str(label) / f"{number}.png")
        meshwright("prepare", images, "--resolution", 8, "--channels", 1, "--out", features)

    config = Path(__file__).with_name("digits.toml")
    meshwright("train", config, "--data", features, "--out", run, *options)
    meshwright(
        *("sample", run, "--per-class", 10, "--guidance", 3, "--scheduler", "ddpm", "--steps", 100),
        *("--out", out / "digits.png", "--npz", out / "digits.npz"),
    )

    drawn = np.load(out / "digits.npz")
    classifier = SVC().fit(pixels.reshape(-1, 64), digits.target)
    share = classifier.score(drawn["images"].reshape(-1, 64), drawn["labels"])
    print(f"a classifier of the real digits gives {share:.0%} of the samples their class")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["runs/digits"])
