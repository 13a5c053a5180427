"""Models with the less common operations: their work is divided, and their numbers are right."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import check, on_mesh
from support.small import Mlp, mse
from support.work import busiest_share
from torch import nn

from meshwright.errors import BatchError
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
MODES = ["static", "dynamic"]


class Medley(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.linear = nn.EmbeddingBag(10, 18, padding_idx=1), nn.Linear(18, 18)
        self.double()

    def forward(self, ids, y=None):
        image = self.linear(self.bag(ids)).view(-1, 2, 3, 3)
        warped = F.grid_sample(image, image.movedim(1, -1).tanh(), align_corners=False)
        spectra = torch.fft.irfft2(torch.fft.rfft2(warped) ** 2, (3, 3))
        solved = torch.linalg.solve(image @ image.mT + torch.eye(3), spectra)
        return solved.diagonal(0, 2, 3).prod(-1) + solved.flatten(2).median(-1).values


@pytest.mark.parametrize(("mode", "parts"), [("static", 2), ("dynamic", 1)])
def test_nothing_runs_whole_and_static_mode_keeps_its_micro_batches(mode, parts):
    generator = torch.Generator().manual_seed(0)
    ids, wanted = torch.randint(10, (8, 3), generator=generator), torch.ones(8, 2).double()
    check({"dp": 2, "tp": 2}, Medley, [(ids, wanted)], loss_fn=mse, micro_batches=parts, mode=mode)


class Determinants(nn.Module):
    """Torch's kernels save other factors for a matrix that is not contiguous."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3, 4).double()

    def forward(self, x, y=None):
        matrices = self.linear(x).tanh()
        views = (matrices, matrices.mT, matrices[:, 1:, 1:], matrices.mT.contiguous())
        return sum(view.det() + view.slogdet().logabsdet for view in views)


@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_of_a_determinant_does_not_depend_on_strides(mode):
    x = torch.randn(4, 4, 3, generator=torch.Generator().manual_seed(0)).double()
    check({"tp": 2}, Determinants, [(x, torch.ones(4).double())], loss_fn=mse, mode=mode)


def test_a_depthwise_convolution_is_divided_by_its_channels():
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 4, 1))

    x = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
    options = {"forward_fn": lambda model, batch: model(batch[0]), "look": lambda run: run.plan}
    records = check({"tp": 2}, make_model, [(x, x[..., 2:])], loss_fn=mse, **options)
    assert busiest_share(records[0].seen) == 0.5


def test_a_factorisation_that_fails_ends_the_step():
    """As on one device. The kernel would otherwise give the part that it has finished."""

    def loss_fn(output, batch):
        return torch.linalg.cholesky(batch[1] + 0.01 * output.tanh()).sum()

    x, fine = torch.ones(2, 6, 6), torch.eye(6).repeat(2, 1, 1)
    check({"dp": 2}, Mlp, [(x, fine)], loss_fn=loss_fn)
    broken = [(x, torch.stack([fine[0], -fine[1]]))]
    with pytest.raises(BatchError, match=r"linalg\.cholesky"):
        simulate({"dp": 2}, lambda mesh: on_mesh(mesh, Mlp, broken, loss_fn=loss_fn))


@pytest.mark.parametrize("mode", MODES)
def test_a_complex_solution_that_torch_conjugates_by_a_flag(mode):
    def loss_fn(output, batch):
        sides = torch.complex(batch[0], batch[0].cos())
        matrices = torch.complex(output, batch[0]) + 9 * torch.eye(6)
        factors = torch.linalg.lu_factor(matrices)
        solved = torch.linalg.solve(matrices, sides, left=False)
        return (solved + torch.linalg.lu_solve(*factors, sides, left=False)).imag.square().sum()

    x = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(0)).double()
    check({"dp": 2}, lambda: Mlp(blocks=1).double(), [(x,)], loss_fn=loss_fn, mode=mode)
