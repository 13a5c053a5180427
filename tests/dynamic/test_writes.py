"""`x.data = y` and its kind give one device's result, or raise before any weight changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import compare, small
from support.eager import assert_same, assert_same_model, refusal
from torch import nn

import meshwright as mw
from meshwright.dynamic.tensors import MeshTensor
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")


class Student(nn.Module):
    """`write(model, hidden)` runs between two uses of every tensor."""

    def __init__(self, write):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.write = nn.Linear(6, 8), nn.Linear(8, 6), write
        self.teacher = nn.Parameter(torch.randn(8, 6), requires_grad=False)
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x, y):
        hidden = self.up(x.sin() + self.down(F.linear(x, self.teacher))).tanh()
        self.write(self, hidden)
        target = F.linear(x, self.teacher) - self.centre.clone()
        return F.mse_loss(self.down(hidden), y) + F.mse_loss(self.up(x), target)


def assign_to_frozen(m, hidden):
    m.teacher.data = 0.5 * m.teacher.data + 0.5 * m.up.weight.data


def update_frozen(m, hidden):
    m.teacher.data.mul_(0.5).add_(m.up.weight.data, alpha=0.5)
    m.teacher.data[1:3, ::2] += hidden.detach().mean()
    torch._foreach_lerp_([m.teacher], [m.up.weight.detach()], 0.1)


def assign_plain_to_frozen(m, hidden):
    m.teacher.data = torch.linspace(-1, 1, 48).view(8, 6)


def assign_to_trained(m, hidden):
    m.up.weight.data = torch.renorm(m.up.weight.data, 2, 0, 0.5)
    m.down.weight.data = m.down.weight.data.clamp(-0.2, 0.2)


def update_trained(m, hidden):
    m.down.weight.data.clamp_(-0.2, 0.2)
    m.up.bias.data.copy_(hidden.detach().mean(0))
    m.up.weight.data *= 0.9


def assign_to_buffer(m, hidden):
    m.centre.data = 0.5 * m.centre.data + 0.5 * hidden.detach().mean(0)


def update_buffer(m, hidden):
    m.centre.data.mul_(0.5).add_(hidden.detach().mean(0), alpha=0.5)


def assign_to_activation(m, hidden):
    hidden.data = hidden.data.round(decimals=1)


def write_to_all(m, hidden):
    for write in (assign_to_frozen, update_frozen, update_trained, assign_to_buffer):
        write(m, hidden)


WRITES = [
    *(assign_to_frozen, update_frozen, assign_plain_to_frozen, assign_to_trained, update_trained),
    *(assign_to_buffer, update_buffer, assign_to_activation),
]


@pytest.mark.parametrize(
    ("write", "sizes", "strategy"),
    [
        *((write, {"dp": 2}, {}) for write in WRITES),
        (write_to_all, {"dp": 1}, {}),
        (write_to_all, {"tp": 2}, {"micro_batches": 2}),
        (write_to_all, {"dp": 2}, {"sharding_stage": 2, "micro_batches": 2}),
        (write_to_all, {"pp": 2}, {"micro_batches": 2}),
    ],
)
def test_a_run_keeps_what_forward_writes(write, sizes, strategy):
    compare.check(sizes, lambda: Student(write), small.vectors(), mode="dynamic", **strategy)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("write", WRITES)
def test_your_own_loop_keeps_what_forward_writes(write, stage):
    def train(model, optimizer):
        for x, y in small.vectors():
            optimizer.zero_grad()
            model(x, y).backward()
            optimizer.step()
        return model

    def script(mesh):
        model = Student(write)
        config = {"dp_config": {"sharding_level": stage}}
        train(*mw.parallelize(model, compare.sgd(model), mesh, config))
        assert_same_model(model, expected)
        assert_same(model.centre, expected.centre)

    expected = train(model := Student(write), compare.sgd(model))
    simulate({"dp": 2}, script)


def share_a_parameter(m, hidden):
    m.teacher.data = m.up.weight.data


def share_with_a_buffer(m, hidden):
    m.centre.data = m.up.bias.data


def replace_a_parameter(m, hidden):
    m.teacher = nn.Parameter(m.teacher * 0.5, requires_grad=False)


def change_the_type(m, hidden):
    m.down.bias.data = m.down.bias.data[:1].clone()


def set_memory(m, hidden):
    m.teacher.set_(m.teacher * 0.5)


def set_plain_memory(m, hidden):
    m.centre.set_(hidden.detach().mean(0))


def write_to_what_was_taken(m, hidden):
    m.centre.data = mean = hidden.detach().mean(0)
    mean.mul_(2)


@pytest.mark.parametrize(
    ("write", "strategy", "remedy"),
    [
        (share_a_parameter, {}, "clone"),
        (share_with_a_buffer, {}, "clone"),
        (write_to_what_was_taken, {}, "clone"),
        (replace_a_parameter, {}, ".data.copy_"),
        (change_the_type, {}, "before `distribute`"),
        (set_memory, {}, "`.data`"),
        (set_plain_memory, {}, "`.data`"),
        (assign_to_frozen, {"sharding_stage": 3}, "a lower stage"),
        (update_trained, {"sharding_stage": 3}, "a lower stage"),
        (update_frozen, {"precision": "bf16"}, "fp32"),
        (update_trained, {"recompute": "full"}, 'recompute="none"'),
    ],
)
def test_a_write_that_cannot_be_kept_raises_and_changes_no_weight(write, strategy, remedy):
    def script(mesh):
        model, batch = Student(lambda *_: None), small.vectors()[0]
        weights = copy.deepcopy(dict(model.named_parameters()))
        options = {"strategy": mw.Strategy(**strategy), "mode": "dynamic"}
        run = mw.distribute(model, compare.sgd(model), batch, mesh, **options)
        model.write = write
        refusal(lambda: run(batch), remedy)
        state = run.full_state_dict()
        torch.testing.assert_close({name: state[name] for name in weights}, weights)

    simulate({"dp": 2}, script)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x * 2,
        lambda x: x.t(),
        lambda x: x[1:, 2],
        lambda x: x.sum(0, keepdim=True).expand(3, 4),
        lambda x: x.sum(),
        lambda x: (x > 0).long()[:0],
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_plain_tensor_takes_the_whole_of_a_distributed_one(make, context):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))

    def script(mesh):
        with context():
            plain = torch.zeros(2)
            plain.data = make(mw.shard_tensor(x, mesh, [mw.Shard(0)]))
        assert type(plain) is torch.Tensor
        torch.testing.assert_close(plain, make(x))

    simulate({"dp": 2}, script)


def test_two_distributed_tensors_share_their_memory_afterwards():
    def script(mesh):
        a, b = (
            mw.shard_tensor(nn.Parameter(torch.ones(4, 4)), mesh, [mw.Shard(d)]) for d in (0, 1)
        )
        a.data = b.data
        b.data.mul_(3)
        assert_same(a, torch.full((4, 4), 3.0))

    simulate({"dp": 2}, script)


def test_a_write_to_a_plain_tensor_that_was_taken_as_data_is_not_dropped():
    def script(mesh):
        w, plain = mw.shard_tensor(torch.zeros(4), mesh, [mw.Shard(0)]), torch.ones(4)
        w.data = plain
        plain.mul_(2)
        refusal(w.sum, "clone")
        w.data = plain.clone()
        plain.mul_(2)
        return w.sum().item()

    assert simulate({"dp": 2}, script) == [8.0, 8.0]


def into_a_plain_tensor(w):
    torch.zeros(5, 4)[1:].copy_(w).sum().backward()


class PlainGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: torch.ones(4, 4))


@pytest.mark.parametrize(
    "backward",
    [
        lambda w: w.t().backward(torch.ones(4, 4)),
        lambda w: w.backward(torch.ones(4, 4)),
        lambda w: setattr(w, "grad", torch.autograd.grad(w + 1, w, torch.ones(4, 4))[0]),
        lambda w: PlainGradient.apply(w).sum().backward(),
        into_a_plain_tensor,
    ],
)
@pytest.mark.parametrize("is_marked", [True, False])
def test_a_distributed_tensor_gets_a_distributed_gradient(backward, is_marked):
    def script(mesh):
        w = mw.shard_tensor(torch.zeros(4, 4), mesh, [mw.Shard(0)], requires_grad=is_marked)
        backward(w.requires_grad_())
        assert isinstance(w.grad, MeshTensor)
        assert_same(w.grad, torch.ones(4, 4))

    simulate({"dp": 2}, script)
