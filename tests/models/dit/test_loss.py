import math

import pytest
import torch
from support.diffusion import latent_batch, tiny_dit

from meshwright.errors import BatchError
from meshwright.models.dit.loss import add_noise, diffusion_forward, diffusion_loss

BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64).tolist()


def by_the_equations(x0, noise, t, prediction):
    """x_t, mse and vb of one sample, in float64, with nothing rearranged."""

    def product(step):
        return math.prod(1 - beta for beta in BETAS[: step + 1])

    def posterior_mean(start):
        of_x = (1 - product(t - 1)) * math.sqrt(1 - BETAS[t]) * x
        return (BETAS[t] * math.sqrt(product(t - 1)) * start + of_x) / (1 - product(t))

    def phi(z):
        return (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2

    x = math.sqrt(product(t)) * x0 + math.sqrt(1 - product(t)) * noise
    predicted, v = prediction.chunk(2)
    u = max(t, 1)
    q = math.log(BETAS[u] * (1 - product(u - 1)) / (1 - product(u)))
    mean = posterior_mean((x - math.sqrt(1 - product(t)) * predicted.detach()) / product(t) ** 0.5)
    s = (v + 1) / 2 * math.log(BETAS[t]) + (1 - (v + 1) / 2) * q
    if t:
        terms = (s - q - 1 + (q - s).exp() + (posterior_mean(x0) - mean) ** 2 * (-s).exp()) / 2
    else:
        plus, minus = (phi((x0 - mean + edge / 255) * (-s / 2).exp()) for edge in (1, -1))
        mass = torch.where(x0 < -0.999, plus, torch.where(x0 > 0.999, 1 - minus, plus - minus))
        terms = -mass.clamp(min=1e-12).log()
    return x, (noise - predicted).square().mean(), terms.mean() / math.log(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [[0], [1], [2], [500], [999], [0, 37, 0, 998]], ids=str)
def test_the_loss_and_its_gradient_follow_the_equations(steps, dtype):
    batch = {**latent_batch(rows=len(steps)), "timesteps": torch.tensor(steps)}
    drawn = torch.randn(len(steps), 6, 8, 8, generator=torch.Generator().manual_seed(0))
    drawn[:, 0, 0] *= 30  # far enough out for the likelihood's floor
    exact = drawn.to(dtype).double().requires_grad_()
    rows = zip(batch["latents"].double(), batch["noise"].double(), steps, exact)
    x, mse, vb = map(torch.stack, zip(*(by_the_equations(*row) for row in rows)))
    (mse + vb).mean().backward()

    prediction = drawn.to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        noisy, draws = add_noise(batch)
        losses = diffusion_loss({"prediction": prediction, **draws}, batch)
    losses["loss"].backward()
    torch.testing.assert_close(noisy, x.float())
    expected = {"loss": (mse + vb).mean(), "mse": mse.mean(), "vb": vb.mean()}
    torch.testing.assert_close(
        losses, {k: v.float() for k, v in expected.items()}, rtol=1e-5, atol=0
    )
    allowed = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    for ours, theirs in zip(prediction.grad.chunk(2, 1), exact.grad.chunk(2, 1)):
        assert (ours - theirs).norm() <= allowed * theirs.norm()


def test_without_a_learned_variance_the_loss_is_the_mean_squared_error():
    batch = latent_batch()
    output = diffusion_forward(tiny_dit(learn_sigma=False), batch)
    mse = torch.nn.functional.mse_loss(output["prediction"], batch["noise"])
    torch.testing.assert_close(diffusion_loss(output, batch), {"loss": mse, "mse": mse})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timestep": torch.zeros(8)}, 'nearest is "timesteps"'),
        ({"timesteps": torch.zeros(8)}, '"timesteps" is torch.float32'),
        ({"noise": torch.zeros(1, 3, 8, 8)}, r'"noise" .* \[8, 3, 8, 8\]'),
        ({"labels": torch.zeros(8, 1, dtype=torch.long)}, r'"labels" .* \[8\]'),
        ({"dropped": torch.zeros(8)}, "booleans"),
        ({"latents": torch.zeros(8, 3, 8, 8, dtype=torch.uint8)}, '"latents" is torch.uint8'),
    ],
)
def test_a_bad_batch_names_the_key(changes, message):
    with pytest.raises(BatchError, match=message):
        add_noise({**latent_batch(), **changes})


@pytest.mark.parametrize("step", [-1, 1000])
def test_a_time_step_outside_the_schedule_is_an_error(step):
    with pytest.raises(IndexError):
        add_noise({**latent_batch(rows=1), "timesteps": torch.tensor([step])})
