"""Writes in place, through views, and to buffers."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import Applied, check_capture, graph_of
from torch import nn

from meshwright.errors import CaptureError


def through_a_chain_of_views(x, y):
    x.T[1:5].unsqueeze(0)[0, ::2].mul_(y[0, :4])
    return x


def seen_by_an_earlier_view(x, y):
    row, flat = x[1], x.view(-1)
    x += y
    flat[7:9] = 0
    return row, flat


def unseen_by_a_copy(x, y):
    copies = x.clone(), x.T.contiguous(), x.T.reshape(-1), x.repeat(1, 1), torch.cat([x])
    same = x.contiguous(), x.to(x.dtype), x.reshape(-1)
    x.sub_(y, alpha=2)
    return *copies, *same


def unseen_by_a_reshape_that_copies(x, y):
    zeros = torch.zeros_like(x.T)
    zeros.reshape(-1)[:3] = 1
    return zeros + y.T


def by_index_and_mask(x, y):
    x[torch.tensor([2, 0])] = y[:2]
    x[y > 0] = 3.0
    x[:, 1].masked_fill_(y[:, 0] > 0, -1)
    return x.index_add_(0, torch.tensor([1, 1]), y[2:])


def into_a_new_tensor(x, y):
    out = x.new_empty(4, 2, 6, dtype=torch.float32)
    out[:, 0], out[:, 1] = x, y[0]
    return out


def to_the_shape(x, y):
    x.t_().unsqueeze_(0)
    return x * 2


def with_out(x, y):
    with torch.no_grad():
        torch.mul(y, 2, out=(doubled := torch.empty_like(y)))
        torch.cumsum(y, 1, out=(sums := y.new_empty(0)))
    return x * doubled + sums


def behind_autograds_back(x, y):
    x.data.clamp_(-0.5, 0.5)
    x.detach()[0] = 1
    return x * y


def by_replacing_the_data(x, y):
    before = x.detach()
    x.data = x.data.sign()
    return x * y, before


def to_the_diagonal(x, y):
    x.diagonal(1).add_(y[0, :4])
    return x, (y @ y.T).fill_diagonal_(-2)


def by_an_activation(x, y):
    F.relu(x[:, :3], inplace=True)
    return F.silu(x + y, inplace=True)


@pytest.mark.parametrize(
    "write",
    [
        *(through_a_chain_of_views, seen_by_an_earlier_view, unseen_by_a_copy),
        *(unseen_by_a_reshape_that_copies, by_index_and_mask, into_a_new_tensor, to_the_shape),
        *(with_out, behind_autograds_back, by_replacing_the_data, to_the_diagonal),
        by_an_activation,
    ],
)
def test_a_write(write):
    torch.manual_seed(0)
    check_capture(Applied(lambda x, y: write(x * 1, y), *torch.randn(2, 4, 6)))


def test_a_view_whose_base_has_changed_its_shape_is_refused():
    def function(x):
        x = x * 1
        row = x[0]
        return x.t_() * row

    with pytest.raises(CaptureError, match="without the underscore"):
        graph_of(Applied(function, torch.ones(4, 4)))


class Averaging(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.weight = update, nn.Parameter(torch.linspace(-1, 2, 4))
        self.register_buffer("average", torch.ones(4))

    def forward(self):
        self.update(self, 0.9 * self.average + 0.1 * self.weight.detach())
        return self.weight * self.average


UPDATES = {
    "in place": lambda module, new: module.average.copy_(new),
    "in part": lambda module, new: module.average.data[1:3].copy_(new[:2]),
    "replaced": lambda module, new: setattr(module, "average", new),
    "data replaced": lambda module, new: setattr(module.average, "data", new),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_buffer_is_updated(name):
    graph = check_capture(Averaging(UPDATES[name]))
    assert [output.name for output in graph.outputs if output.kind == "update"] == ["average"]


@pytest.mark.parametrize(
    "change", [lambda w, new: w.data.copy_(new), lambda w, new: setattr(w, "data", new)]
)
def test_changing_a_parameter_is_refused(change):
    with pytest.raises(CaptureError, match="changes the parameter weight"):
        graph_of(Averaging(lambda module, new: change(module.weight, new)))


def test_writing_to_one_of_two_views_from_outside_the_model_is_refused():
    outside = torch.zeros(8)
    left, whole = outside[:4], outside.view(2, 4)

    def update(module, new):
        left.add_(new)
        module.average.copy_(whole.sum(0))

    with pytest.raises(CaptureError, match="another that shares its memory"):
        graph_of(Averaging(update))
    assert not outside.any()
