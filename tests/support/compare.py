"""Training on a mesh and on one device, and comparing the two."""

import math
from dataclasses import dataclass, field

import torch

import meshwright as mw
from meshwright.job.simulator import simulate


@dataclass
class Record:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    seen: object = None


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw(model):
    # With the default eps, a gradient that is zero but for rounding moves a weight by a whole step.
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)


def on_one_device(
    make_model, batches, make_optimizer=sgd, loss_fn=None, forward_fn=None, clip=None
):
    """Plain PyTorch, with nothing of ours."""
    model, record = make_model(), Record()
    made = make_optimizer(model)
    optimizers = made if isinstance(made, list) else [made]
    for batch in batches:
        model.zero_grad()
        if forward_fn:
            output = forward_fn(model, batch)
        else:
            output = model(**batch) if isinstance(batch, dict) else model(*batch)
        loss = loss_fn(output, batch) if loss_fn else getattr(output, "loss", output)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        for optimizer in optimizers:
            optimizer.step()
        record.losses.append(loss.item())
        record.norms.append(norm.item())
        named = model.named_parameters()
        record.gradients.append({name: p.grad.clone() for name, p in named if p.grad is not None})
    record.weights = model.state_dict()
    return record


def on_mesh(
    mesh,
    make_model,
    batches,
    make_optimizer=sgd,
    loss_fn=None,
    forward_fn=None,
    clip=None,
    look=None,
    mode="static",
    **strategy,
):
    """One rank's record. `look(run)` is called at the end, and its result kept as `seen`."""
    model, record = make_model(), Record()
    strategy = mw.Strategy(**{"compile": False, **strategy}, clip_grad_norm=clip or math.inf)
    run = mw.distribute(
        model,
        make_optimizer(model),
        batches[0],
        mesh,
        loss_fn=loss_fn,
        forward_fn=forward_fn,
        strategy=strategy,
        mode=mode,
    )
    for batch in batches:
        record.losses.append(run(batch).item())
        record.norms.append(run.grad_norm.item())
        record.gradients.append(run.full_gradients())
    record.weights = run.full_state_dict()
    record.seen = look(run) if look else None
    return record


def distance(actual, expected):
    return (actual.double().cpu() - expected.double().cpu()).norm().item()


def assert_tensors_match(actual, expected, tolerance=1e-5):
    """Each tensor's error, relative to its own norm. One that is all rounding noise (the gradient
    of a key bias) is judged against a hundredth of the typical tensor."""
    assert actual.keys() == expected.keys()
    norms = {name: tensor.double().norm().item() for name, tensor in expected.items()}
    floor = 0.01 * sorted(norms.values())[len(norms) // 2]
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        error = distance(actual[name], tensor) / max(norms[name], floor, 1e-30)
        assert error <= tolerance, f"{name} is off by {error:.1e}"


def assert_same_run(records, expected, tolerance=1e-5):
    for record in records:
        torch.testing.assert_close(record.losses, expected.losses, rtol=tolerance, atol=0)
        torch.testing.assert_close(record.norms, expected.norms, rtol=tolerance, atol=0)
        for actual, wanted in zip(record.gradients, expected.gradients, strict=True):
            assert_tensors_match(actual, wanted, tolerance)
        assert_tensors_match(record.weights, expected.weights, tolerance)
        # Each rank gathers from its own replicas, so this shows that none has drifted.
        torch.testing.assert_close(record.weights, records[0].weights, rtol=0, atol=0)


_REFERENCE_OPTIONS = ("make_optimizer", "loss_fn", "forward_fn", "clip")


def check(sizes, make_model, batches, workers=None, device="cpu", **options):
    """Train in the simulator on `device`, or on real `workers`, and compare with one CPU."""

    def script(mesh):
        return on_mesh(mesh, make_model, batches, **options)

    if workers:
        records = workers(math.prod(sizes.values())).run(lambda: script(mw.init_mesh(**sizes)))
    else:
        records = simulate(sizes, script, device=device)
    shared = {name: options[name] for name in _REFERENCE_OPTIONS if name in options}
    assert_same_run(records, on_one_device(make_model, batches, **shared))
    return records
