"""Scripts that change between steps, run in plain PyTorch and on a mesh."""

from types import SimpleNamespace

import torch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

from .compare import assert_tensors_match


def rows(count=5, size=8):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(2, size, 8, generator=generator)) for _ in range(count)]


def new_script(*steps):
    """An MLP with its loss. Each of `steps` changes it, and `seen` is for what it wants compared.

    `before(step)` runs before each step, and `extra(output)` is added to the loss.
    """
    torch.manual_seed(0)
    script = SimpleNamespace(
        model=nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)),
        criterion=nn.MSELoss(),
        before=lambda step: None,
        extra=lambda output: 0,
        seen=[],
    )
    for step in steps:
        step(script)
    script.optimizer = torch.optim.SGD(script.model.parameters(), 0.1)
    script.loss_fn = lambda output, batch: script.criterion(output, batch[1]) + script.extra(output)
    return script


def trained(script, batches, mesh=None, mode="static", **strategy):
    """The losses, the last weights, what the script saw, and how many Programs were made."""

    def plain_step(batch):
        script.optimizer.zero_grad()
        loss = script.loss_fn(script.model(batch[0]), batch)
        if loss.requires_grad:
            loss.backward()
            script.optimizer.step()
        return loss

    run = plain_step
    if mesh is not None:
        run = mw.distribute(
            script.model,
            script.optimizer,
            batches[0],
            mesh,
            loss_fn=script.loss_fn,
            forward_fn=lambda model, batch: model(batch[0]),
            strategy=mw.Strategy(**{"compile": False} | strategy),
            mode=mode,
        )
    losses = []
    for step, batch in enumerate(batches):
        script.before(step)
        losses.append(run(batch).detach())
    return SimpleNamespace(
        losses=torch.stack(losses),
        weights=script.model.state_dict() if mesh is None else run.full_state_dict(),
        seen=script.seen,
        captures=getattr(getattr(run, "_engine", None), "captures", None),
    )


def check_script(change, sizes, mode="static", batches=None, **strategy):
    """`change(script)` makes the script. Gives rank 0's record."""
    batches = batches or rows()
    expected = trained(new_script(change), batches)
    found = simulate(
        sizes, lambda mesh: trained(new_script(change), batches, mesh, mode, **strategy)
    )
    for record in found:
        torch.testing.assert_close(record.losses, expected.losses)
        assert_tensors_match(record.weights, expected.weights)
        torch.testing.assert_close(record.seen, expected.seen)
    return found[0]
