"""A new length or number of rows takes over the plan and the compiled code of earlier ones."""

import gc
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from support.compare import assert_same_run, check, on_mesh, on_one_device, sgd
from support.small import EAGER, Mlp, mse, start, vectors
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api import static_mode
from meshwright.job.simulator import simulate
from meshwright.runtime import background_compiler, compile_worker, inductor
from meshwright.runtime.symbolic_sizes import Formulas

SHAPES = [(4, 12), (4, 17), (8, 10), (4, 22)]


def batches(shapes=SHAPES):
    return [token_batch(*shape, seed=seed, padded=True) for seed, shape in enumerate(shapes)]


def traffic(run):
    return sorted((row["kind"], row["axis"], row["phase"]) for row in run.collectives().rows())


@pytest.mark.parametrize(
    ("architecture", "sizes", "options"),
    [
        ("llama", {"dp": 2, "tp": 2}, {"sequence_parallel": True}),
        ("gpt2", {"pp": 2, "cp": 2}, {"micro_batches": 2}),
        ("mixtral", {"ep": 2}, {}),
    ],
)
def test_a_new_shape_needs_no_solver_and_has_the_same_traffic(
    monkeypatch, architecture, sizes, options
):
    solved, plan_for = [], static_mode.plan_for
    monkeypatch.setattr(static_mode, "plan_for", lambda *a: solved.append(a) or plan_for(*a))
    model = partial(tiny_model, architecture)
    derived, *_ = check(sizes, model, batches(), look=traffic, **options)
    assert len(solved) == 1
    alone, *_ = check(sizes, model, batches()[-1:], look=traffic, **options)
    assert derived.seen == alone.seen


def test_old_shapes_are_forgotten_with_a_warning(monkeypatch):
    monkeypatch.setattr(static_mode, "_NODES_KEPT", 0)
    monkeypatch.setattr("meshwright.capture.trie._EVENTS_KEPT", 0)

    def script(mesh):
        run = start(mesh)
        first = weakref.ref(run._engine.compiled()[0])
        with pytest.warns(mw.MeshwrightWarning, match="has met 4 shapes") as caught:
            for rows in range(6, 16):
                run(vectors(1, rows)[0])
        gc.collect()
        assert first() is None and len(caught) == 1

    simulate({"dp": 1}, script)


def test_a_column_of_changing_strings_costs_nothing():
    def script(mesh):
        model, (x, y) = Mlp(), vectors()[0]
        options = {"forward_fn": lambda m, batch: m(batch[0]), "loss_fn": mse, "strategy": EAGER}
        run = mw.distribute(model, sgd(model), (x, y, ["a"] * 5), mesh, **options)
        for word in "some", "other", "words":
            run((x, y, [word] * len(word)))
        return run._engine.captures, len(run._engine._traces._paths)

    assert simulate({"dp": 2}, script) == [(1, 1)] * 2


def test_formulas_follow_products_and_slices():
    def numbers(rows, length):
        return rows, length, rows * length, length - 1, 64, 64 * length, rows * (length - 1)

    formulas = Formulas.fitted([numbers(4, 100), numbers(4, 128), numbers(6, 77)])
    new = numbers(9, 500)
    assert len(formulas.free) == 2
    assert formulas.numbers([new[position] for position in formulas.free]) == new


def until_compiled(run):
    """The worker is waited for here, where a job would go on with its steps."""
    worker = run._engine._background._worker
    while worker is not None and worker.poll() is None:
        time.sleep(0.1)


def train_on_changing_shapes(mesh, make_model, listed, **options):
    """Gives the record, and how many graphs each step ran uncompiled that could be compiled."""
    counts, step = [], mw.DistModel.__call__
    interpreted = background_compiler.interpreted

    def counting(graph, device):
        function = interpreted(graph, device)

        def call(*args):
            counts[-1] += inductor.is_worth_compiling(graph)
            return function(*args)

        return call

    def waiting(run, batch):
        counts.append(0)
        until_compiled(run)
        return step(run, batch)

    with (
        mock.patch.object(background_compiler, "interpreted", counting),
        mock.patch.object(inductor, "inductor_compile", lambda module, *_: module),
        mock.patch.object(mw.DistModel, "__call__", waiting),
    ):
        return on_mesh(mesh, make_model, listed, compile=True, **options), counts


def test_later_shapes_get_compiled_code_and_never_wait_for_it():
    listed = [vectors(1, rows)[0] for rows in (5, 6, 7, 8, 9, 10, 11, 300, 8)]
    ((record, counts),) = simulate(
        {"dp": 1}, partial(train_on_changing_shapes, make_model=Mlp, listed=listed, loss_fn=mse)
    )
    assert_same_run([record], on_one_device(Mlp, listed, loss_fn=mse))
    assert all(counts[3:6]) and not counts[6] and not counts[-1]


def test_code_that_was_compiled_for_a_broadcast_input_gets_all_of_a_later_one():
    first, later = torch.ones(1, 3).expand(4, 3), torch.arange(15.0).view(5, 3)
    strides = compile_worker.strides_in(compile_worker.order_of(first), later.shape)
    for tensor in later, later.T.contiguous().T, later[:1].expand(5, 3):
        laid = background_compiler._laid_out(tensor, strides)
        assert laid.stride() == strides and torch.equal(laid, tensor)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (background_compiler, "_WORKER", "import os; os.kill(os.getpid(), 9)"),
        (background_compiler.sys, "executable", "/no/such/python"),
    ],
    ids=["killed", "never started"],
)
def test_the_training_goes_on_without_the_compiler(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    listed = [vectors(1, rows)[0] for rows in range(5, 12)]
    script = partial(train_on_changing_shapes, make_model=Mlp, listed=listed, loss_fn=mse)
    with pytest.warns(mw.MeshwrightWarning, match="stays uncompiled"):
        ((record, counts),) = simulate({"dp": 1}, script)
    assert_same_run([record], on_one_device(Mlp, listed, loss_fn=mse))
    assert all(counts[3:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [({"tp": 2}, {"sequence_parallel": True}), ({"pp": 2}, {"micro_batches": 2})],
)
def test_a_llama_compiled_for_symbolic_sizes_equals_one_device(workers, sizes, options):
    listed = batches([(4, length) for length in (12, 16, 20, 24, 28, 14, 18, 22, 40)])

    def script():
        return train_on_changing_shapes(mw.init_mesh(**sizes), tiny_model, listed, **options)

    records, counts = zip(*workers(2).run(script))
    assert_same_run(records, on_one_device(tiny_model, listed))
    assert all(own[3] and not any(own[6:]) for own in counts)
