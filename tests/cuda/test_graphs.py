"""A step that is replayed as a CUDA graph is the step that would have been launched."""

from functools import partial

import pytest
import torch
from support.compare import adamw
from support.cuda import COMPILED
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.runtime.executor import Executor

pytestmark = pytest.mark.cuda
gpt2 = partial(tiny_model, "gpt2", num_hidden_layers=1, pad_token_id=None, resid_pdrop=0.2)


def history(cuda_graphs):
    """With dropout, a number that changes, an evaluation, and another shape in between."""
    model, lengths = gpt2(), [8] * 6 + [6] + [8] * 4
    strategy = mw.Strategy(cuda_graphs=cuda_graphs, micro_batches=2, compile=COMPILED)
    run = mw.distribute(
        model,
        adamw(model),
        token_batch(4, 8),
        mw.init_mesh(dp=1),
        loss_fn=lambda output, batch, weight: output.loss * weight,
        strategy=strategy,
    )
    losses, gradients = [], []
    for step, length in enumerate(lengths):
        losses.append(run.train()(token_batch(4, length, step), weight=1 + step / 4))
        gradients.append(model.transformer.ln_f.weight.grad)
        if step == 3:
            losses.append(run.eval()(token_batch(4, 8), weight=1.0))
    return [t.cpu() for t in (*losses, *gradients)], run.full_state_dict()


def test_replays_follow_the_batch_the_numbers_and_the_random_draws(monkeypatch):
    expected, launched, run = history(False), [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *a: launched.append(0) or run(*a))
    torch.testing.assert_close(history(True), expected)
    assert len(launched) == 3 + 1 + 1 + 3


def test_a_step_in_which_the_host_takes_part_says_that_it_is_not_replayed():
    model, batch = tiny_model("mixtral", num_hidden_layers=1), token_batch()
    strategy = mw.Strategy(cuda_graphs=True, compile=False)
    run = mw.distribute(model, adamw(model), batch, mw.init_mesh(dp=1), strategy=strategy)
    with pytest.warns(mw.MeshwrightWarning, match="cuda_graphs has no effect, since .* experts"):
        losses = [run(batch).item() for _ in range(4)]
    assert losses == sorted(losses, reverse=True)
