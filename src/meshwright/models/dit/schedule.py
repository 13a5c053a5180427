"""The linear noise schedule of DDPM, as a table of coefficients for each time step."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

STEPS, FIRST_BETA, LAST_BETA = 1000, 1e-4, 0.02


class Coefficients(NamedTuple):
    """Each is `[B, 1, 1, 1]`.

    Attributes:
        signal, noise: x_t = signal * x_0 + noise * eps.
        gap: The true posterior's mean less the model's, for each unit of predicted less true noise.
        log_variance: That of the true posterior. Step 0, whose variance is 0, takes step 1's.
        log_range: ln beta less `log_variance`.
    """

    signal: Tensor
    noise: Tensor
    gap: Tensor
    log_variance: Tensor
    log_range: Tensor


def coefficients(timesteps: Tensor, dtype: torch.dtype) -> Coefficients:
    """They are worked out in float64 and rounded once. `kept` is what DDPM calls alpha-bar."""
    beta = np.linspace(FIRST_BETA, LAST_BETA, STEPS, dtype=np.float64)
    kept = np.cumprod(1 - beta)
    variance = beta * (1 - np.append(1, kept[:-1])) / (1 - kept)
    variance[0] = variance[1]
    columns = (
        np.sqrt(kept),
        np.sqrt(1 - kept),
        beta / np.sqrt((1 - beta) * (1 - kept)),
        np.log(variance),
        np.log(beta / variance),
    )
    table = torch.tensor(np.stack(columns, axis=1), dtype=dtype, device=timesteps.device)
    rows = F.embedding(timesteps, table)  # indexing would take a negative step from the end
    return Coefficients(*rows[:, :, None, None].chunk(len(columns), dim=1))
