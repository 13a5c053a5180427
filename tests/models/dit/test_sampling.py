import json
import sys

import numpy as np
import pytest
import torch
from support.diffusion import TINY, tiny_dit
from torch import nn

from meshwright.data.features import Features
from meshwright.data.images.feature_writer import write_features
from meshwright.errors import InputError
from meshwright.models.dit.images import save_grid, to_images
from meshwright.models.dit.sampling import SCHEDULERS, sample
from meshwright.models.dit.vae import Vae

diffusers = pytest.importorskip("diffusers")
Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")
KEPT = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)


@pytest.mark.parametrize(("guidance", "steps"), [(4.0, 25), (0.5, 7)])
def test_the_default_is_guided_ddim_on_the_training_schedule(guidance, steps):
    model, y = tiny_dit(), torch.tensor([0, 4, 2])
    state = torch.get_rng_state()
    ours = sample(model, y.tolist(), guidance=guidance, steps=steps, seed=5, batch_size=2)
    assert model.training and torch.equal(torch.get_rng_state(), state)

    x = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(5)).double()
    model, stride = model.double().eval(), 1000 // steps
    for t in range(stride * (steps - 1), -1, -stride):
        noise, null = (model(x, torch.full([3], t), c)[:, :3] for c in (y, torch.full([3], 5)))
        noise = null + max(guidance, 1) * (noise - null)
        clean = (x - (1 - KEPT[t]).sqrt() * noise) / KEPT[t].sqrt()
        kept = KEPT[t - stride] if t else 1
        x = kept**0.5 * clean + (1 - kept) ** 0.5 * noise
    assert (ours - x).norm() <= 1e-4 * x.norm()


class Perfect(nn.Module):
    """The best denoiser for data that is normal, with its label as mean and a deviation of 0.5."""

    config = TINY["DiT"]

    def __init__(self):
        super().__init__()
        self.deviation = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, t, y):
        kept = torch.tensor(np.interp(t, range(1000), KEPT)).float().view(-1, 1, 1, 1)
        centred = x - kept.sqrt() * y.view(-1, 1, 1, 1)
        return (1 - kept).sqrt() * centred / (kept * self.deviation**2 + 1 - kept)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_each_scheduler_turns_noise_into_the_data(scheduler):
    options = {"guidance": 1, "steps": 100, "seed": 1}
    latents = sample(Perfect(), [2] * 20, scheduler=scheduler, **options)
    assert latents.mean() == pytest.approx(2, abs=0.05)
    assert latents.std() == pytest.approx(0.5, rel=0.1)
    assert torch.equal(
        sample(Perfect(), [2] * 20, scheduler=SCHEDULERS[scheduler], **options), latents
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [5]}, "label 5 .* 0 to 4"),
        ({"labels": []}, "no labels"),
        ({"guidance": 2}, "no null label"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 1000, "scheduler": "dpm-solver"}, "repeats a time step"),
        ({"scheduler": "eular"}, 'nearest is "euler"'),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        sample(tiny_dit(class_dropout_prob=0), **{"labels": [0], "guidance": 1, **options})


@pytest.mark.parametrize("channels", [1, 3])
def test_the_grid_holds_the_images_row_by_row(tmp_path, channels):
    latents = torch.tensor([-3, -0.6, 0.2]).view(3, 1, 1, 1).repeat(1, channels, 8, 8)
    latents[0, :, 0, 7] = 0.6
    save_grid(to_images(latents), tmp_path / "new" / "grid.png")
    with Image.open(tmp_path / "new" / "grid.png") as grid:
        pixels = np.asarray(grid.convert("L"))
    assert pixels.shape == (134, 134) and pixels[2, 65] == 204
    assert pixels[33::66, 33::66].tolist() == [[0, 51], [153, 255]]


@pytest.fixture
def vae_folder(tmp_path):
    torch.manual_seed(0)
    blocks = {
        f"{way.lower()}_block_types": [f"{way}{role}Block2D"] * 2
        for way, role in (("Down", "Encoder"), ("Up", "Decoder"))
    }
    vae = diffusers.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks)
    vae.save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


def test_images_go_through_a_vae_and_back(vae_folder, tmp_path):
    (tmp_path / "images" / "red").mkdir(parents=True)
    Image.new("RGB", (9, 8), "red").save(tmp_path / "images" / "red" / "a.png")
    vae = Vae(vae_folder, seed=3)
    write_features(tmp_path / "images", tmp_path / "out", 8, encode=vae.encode, vae=vae.name)
    features = Features(tmp_path / "out", (4, 4, 4), 1)
    assert not features.in_pixel_space and features.manifest.vae == str(vae_folder)

    plain = diffusers.AutoencoderKL.from_pretrained(vae_folder, low_cpu_mem_usage=False)
    red = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    drawn = plain.encode(red).latent_dist.sample(torch.Generator().manual_seed(3))
    latents = torch.from_numpy(features.read([0])["latents"])
    torch.testing.assert_close(latents, drawn * 0.18215)
    expected = (plain.decode(drawn).sample / 2 + 0.5).clamp(0, 1)
    torch.testing.assert_close(to_images(latents, vae), expected)


def test_a_missing_or_wrong_vae_is_named(vae_folder, tmp_path):
    with pytest.raises(InputError, match=r"4 channels.*Give the VAE"):
        to_images(torch.zeros(1, 4, 2, 2))
    with pytest.raises(InputError, match=r"3 channels.*decodes 4"):
        to_images(torch.zeros(1, 3, 2, 2), Vae(vae_folder))
    with pytest.raises(InputError, match="cannot load the VAE"):
        Vae(tmp_path)
    config = json.loads((vae_folder / "config.json").read_text())
    (vae_folder / "config.json").write_text(json.dumps({**config, "layers_per_block": 2}))
    with pytest.raises(InputError, match="lacks decoder"):
        Vae(vae_folder)


def test_a_missing_extra_says_how_to_install_it(monkeypatch, tmp_path):
    for module in ("diffusers", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r'needs diffusers.*pip install "\.\[diffusion\]"'):
        sample(tiny_dit(), [0])
    with pytest.raises(InputError, match="needs pillow"):
        save_grid(torch.zeros(1, 1, 8, 8), tmp_path / "grid.png")
