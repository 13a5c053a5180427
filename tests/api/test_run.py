"""What a `DistModel` promises, on small models."""

import copy
import gc
import io
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_tensors_match, check, sgd
from support.small import EAGER, Mlp, OwnStep, mse, start, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.capture.interpreter import Interpreter
from meshwright.job.simulator import simulate

GRID = {"dp": 2, "tp": 2}


def test_groups_hooks_and_a_scheduler_keep_working_and_idle_parameters_stay():
    def build():
        model = Mlp()
        model.unused = nn.Linear(3, 3)
        model.blocks[0].up.weight.requires_grad_(False)
        matrices, rest = (
            [p for p in model.parameters() if (p.ndim == 2) == m] for m in (True, False)
        )
        groups = [{"params": matrices, "weight_decay": 0.3}, {"params": rest, "lr": 0.003}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        mse(model(*vectors(1)[0]), vectors(1)[0]).backward()  # so it has state already
        optimizer.step()
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, scheduler = build()
    for batch in vectors():
        optimizer.zero_grad()
        mse(model(*batch), batch).backward()
        optimizer.step()
        scheduler.step()

    def script(mesh, stage):
        ours, optimizer, scheduler = build()
        had_gradient = []
        optimizer.register_step_pre_hook(lambda *_: had_gradient.append(ours.unused.weight.grad))
        strategy = mw.Strategy(compile=False, sharding_stage=stage)
        run = mw.distribute(ours, optimizer, vectors()[0], mesh, loss_fn=mse, strategy=strategy)
        for batch in vectors():
            run(batch)
            scheduler.step()
        assert (had_gradient, run.steps, run.grad_norm) == ([None] * 3, 3, None)
        weights = run.full_state_dict()
        assert_tensors_match(weights, model.state_dict())
        for name in ("unused.weight", "blocks.0.up.weight"):
            assert torch.equal(weights[name], model.state_dict()[name])

    for stage in (0, 2):
        simulate(GRID, lambda mesh, stage=stage: script(mesh, stage))


def test_metrics_means_and_changing_scalars():
    calls = []

    def loss_fn(output, batch, beta, **more):
        calls.append(beta)
        errors = (output - batch[1]).square()
        counted = batch[1] > 0
        term = mw.Mean((errors * counted).sum(), counted.sum())
        return {
            "loss": 2 * term + beta * errors.mean() * more["gamma"],
            "worst": errors.max(),
            "term": term,
        }

    def script(mesh):
        model, reference = Mlp(), Mlp()
        optimizer = sgd(reference)
        strategy = mw.Strategy(compile=False, micro_batches=2)
        run = mw.distribute(
            model, sgd(model), vectors()[0], mesh, loss_fn=loss_fn, strategy=strategy
        )
        for beta, batch in zip([0, 0.5, 2], vectors()):
            loss = run(batch, beta=beta, gamma=0.3)
            errors = (reference(*batch) - batch[1]).square()
            expected = 2 * errors[batch[1] > 0].mean() + beta * errors.mean() * 0.3
            found = (loss, run.metrics["worst"], run.metrics["term"])
            torch.testing.assert_close(found, (expected, errors.max(), errors[batch[1] > 0].mean()))
            optimizer.zero_grad()
            expected.backward()
            optimizer.step()
        assert (run._engine.captures, loss.shape, set(run.metrics)) == (1, (), {"worst", "term"})

    simulate(GRID, script)


@pytest.mark.parametrize(
    "sizes",
    [{"dp": 4}, pytest.param({"dp": 3, "tp": 2}, marks=pytest.mark.slow), {"pp": 2, "dp": 2}],
)
def test_any_number_of_rows_and_any_length(sizes):
    shapes = [(8, 8), (3, 16), (1, 5), (2, 8), (8, 8)]
    batches = [token_batch(*shape, seed, ragged=True) for seed, shape in enumerate(shapes)]
    check(
        sizes,
        tiny_model,
        batches,
        micro_batches=2,
        make_optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.02),
    )


def test_each_rank_may_bring_its_own_rows():
    def script(mesh):
        run, reference = start(mesh, micro_batches=2).eval(), Mlp()
        x, y = vectors(1, rows=7)[0]
        for edge in (4, 2, 7):
            rows = (
                slice(edge)
                if mesh.get_rank_by_dim_and_process_id("dp", mesh.rank) == 0
                else slice(edge, 7)
            )
            loss = run(run.shard_batch((x[rows], y[rows])))
            torch.testing.assert_close(loss, F.mse_loss(reference(x), y))
        with pytest.raises(mw.InputError, match="same place on the data-parallel axis"):
            run.shard_batch((x + mesh.rank, y))

    simulate({"pp": 2, **GRID}, script)


def test_eval_and_predict_turn_dropout_off_and_change_nothing():
    batch = token_batch(5, padded=True)

    def build():
        return tiny_model("gpt2", resid_pdrop=0.3)

    expected = build().eval()(**batch)

    def script(mesh):
        model = build()
        strategy = mw.Strategy(compile=False, micro_batches=2)
        run = mw.distribute(model, sgd(model), batch, mesh, strategy=strategy)
        torch.testing.assert_close(run.eval()(batch), expected.loss)
        output = run.predict()(batch)
        torch.testing.assert_close((output.logits, output.loss), (expected.logits, expected.loss))
        assert model.training and run.steps == 0
        assert abs(run.train()(batch) - expected.loss) > 1e-3

    simulate({"pp": 2, **GRID}, script)


def test_the_run_starts_from_rank_0s_weights_and_guards_the_model():
    def script(mesh):
        model = Mlp(seed=mesh.rank)
        model.loaded_from = f"/host{mesh.rank}/model"
        run = mw.distribute(model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER)
        torch.testing.assert_close(run.full_state_dict(), Mlp().state_dict(), rtol=0, atol=0)
        assert bool(run.full_state_dict(main_only=True)) == mesh.is_main
        x = vectors()[0][0]
        uses = (
            lambda: model(x),
            lambda: model.blocks[0](x),
            model.state_dict,
            lambda: model.load_state_dict({}),
        )
        for use in uses:
            with pytest.raises(mw.MeshwrightError, match=r"run\.gathered"):
                use()
        with pytest.raises(mw.InputError, match="already belongs to a run"):
            mw.distribute(model, sgd(model), vectors()[0], mesh, loss_fn=mse)

    simulate(GRID, script)


@pytest.mark.parametrize(
    "options", [{}, {"sharding_stage": 3}, {"sharding_stage": 1, "precision": "bf16"}]
)
def test_gathered_lends_the_plain_model_and_keeps_what_is_loaded(options):
    def script(mesh):
        run, other = (
            start(mesh, lambda m: torch.optim.SGD(m.parameters(), 0.0), **options),
            Mlp(seed=5),
        )
        x = vectors()[0][0]
        with run.gathered() as model:
            assert torch.equal(model(x), Mlp()(x))
            twin = copy.deepcopy(model.eval())
            if mesh.is_main:
                model.load_state_dict(other.state_dict())
        assert torch.equal(twin(x), Mlp()(x)) and model.training
        expected = mse(other(x), vectors()[0])
        torch.testing.assert_close(
            run(vectors()[0]), expected, rtol=0.02 if options else 1e-5, atol=0
        )
        torch.testing.assert_close(run.full_state_dict(), other.state_dict(), rtol=0, atol=0)

    simulate({"pp": 2, **GRID}, script)


def test_a_sharded_state_resumes_bit_for_bit():
    def script(mesh):
        def begin():
            return start(
                mesh, lambda m: torch.optim.AdamW(m.parameters()), dropout=0.2, sharding_stage=1
            )

        run, file = begin(), io.BytesIO()
        run(vectors()[0])
        torch.save(run.state_dict(), file)
        expected = [run(batch) for batch in vectors()]
        resumed, state = begin(), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed.set_state_dict(state)
        assert [resumed(batch) for batch in vectors()] == expected
        with pytest.raises(mw.InputError, match="another part of"):
            start(mesh).set_state_dict(state)

    simulate(GRID, script)


def test_changes_to_the_model_take_effect():
    class Counting(Mlp):
        calls, gain = 0, 1.0

        def __init__(self):
            super().__init__()
            self.calls, self.gain = 0, 1.0
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x, y=None):
            self.calls += 1
            self.seen += x.sum()
            return super().forward(x) * self.gain / self.calls + self.seen / 100

    def steps(model, step):
        losses = [step(vectors()[0])]
        model.gain = 2.0
        losses.append(step(vectors()[1]))
        model.blocks[1].requires_grad_(False)
        return [*losses, step(vectors()[2]), step(vectors()[0])]

    reference = Counting()
    optimizer = sgd(reference)

    def plain_step(batch):
        optimizer.zero_grad()
        loss = mse(reference(*batch), batch)
        loss.backward()
        optimizer.step()
        return loss

    expected = steps(reference, plain_step)

    def script(mesh):
        model = Counting()
        run = mw.distribute(model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER)
        torch.testing.assert_close(steps(model, run), expected)
        assert_tensors_match(run.full_state_dict(), reference.state_dict())

    simulate(GRID, script)


def test_an_optimizer_with_a_step_of_its_own_gets_whole_tensors():
    def make_model():
        return Mlp(bias=False).double()

    batches = [tuple(t.double() for t in batch) for batch in vectors()]
    with pytest.warns(mw.MeshwrightWarning, match="OwnStep .* whole tensors"):
        check(
            {"pp": 2, "tp": 2},
            make_model,
            batches,
            loss_fn=mse,
            make_optimizer=lambda m: OwnStep(m.parameters()),
        )


def test_a_plan_prints_explains_itself_and_can_be_given_back():
    def script(mesh):
        plan = start(mesh).plan
        assert "blocks.[0-1].up.weight    [12, 6]  replicate  shard(0)" in str(plan)
        assert "all_reduce tp" in plan.explain("blocks.0")
        assert "why: " in plan.explain("blocks.0.up.weight")
        with pytest.raises(mw.InputError, match=r'nearest is "blocks\.0\.up"'):
            plan.explain("block.0.up")
        assert mw.Plan.from_json(plan.to_json()) == plan

        data = json.loads(plan.to_json())
        for side in ("stored", "gradient"):
            data["parameters"]["blocks.0.up.weight"][side]["placements"][1] = "replicate"
        model = Mlp()
        edited = mw.Plan.from_json(json.dumps(data))
        run = mw.distribute(
            model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER, plan=edited
        )
        assert model.blocks[0].up.weight.shape == (12, 6)
        torch.testing.assert_close(run(vectors()[0]), mse(Mlp()(*vectors()[0]), vectors()[0]))

    simulate(GRID, script)


def test_a_model_with_16_bit_weights_trains_in_fp32():
    def script(mesh):
        model, batch = Mlp().bfloat16(), tuple(t.bfloat16() for t in vectors()[0])
        with pytest.warns(mw.MeshwrightWarning, match="trained in fp32"):
            run = mw.distribute(model, sgd(model), batch, mesh, loss_fn=mse, strategy=EAGER)
        wide = tuple(t.float() for t in batch)
        torch.testing.assert_close(run(batch), mse(Mlp().bfloat16().float()(*wide), wide))

    simulate({"dp": 1}, script)


def test_with_no_launcher_the_mesh_is_one_device():
    mesh = mw.init_mesh()
    assert (mesh.shape, mesh.rank, mesh.is_main) == ([1], 0, True)
    torch.testing.assert_close(
        start(mesh)(vectors()[0]).cpu(), mse(Mlp()(*vectors()[0]), vectors()[0])
    )


@pytest.mark.parametrize("options", [{"sharding_stage": 1}, {"precision": "bf16"}])
def test_weights_changed_in_place_are_used_at_once(options):
    def script(mesh):
        model, batch = Mlp(), vectors()[0]
        strategy = mw.Strategy(compile=False, **options)
        run = mw.distribute(model, sgd(model), batch, mesh, loss_fn=mse, strategy=strategy)
        run(batch)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        torch.testing.assert_close(run(batch), mse(batch[0], batch))
        with pytest.raises(mw.InputError, match=r"data of blocks\.\S+ cannot be replaced"):
            model.double()

    simulate(GRID, script)


def test_a_scheduler_that_steps_on_one_rank_is_caught():
    def script(mesh):
        model, batch = Mlp(), vectors()[0]
        optimizer = sgd(model)
        run = mw.distribute(model, optimizer, batch, mesh, loss_fn=mse, strategy=EAGER)
        if mesh.is_main:
            optimizer.param_groups[0]["lr"] = 0.05
        with pytest.raises(mw.InputError, match=r"0\.05.* on rank 0.* scheduler's step"):
            run(batch)

    simulate(GRID, script)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_run_that_is_dropped_frees_its_model(mode):
    def script(mesh):
        model = tiny_model()
        mw.distribute(model, sgd(model), token_batch(), mesh, strategy=EAGER, mode=mode)(
            token_batch()
        )
        return weakref.ref(model), weakref.ref(model.lm_head.weight)

    def interpreters():
        return sum(type(item) is Interpreter for item in gc.get_objects())

    gc.collect()
    before, references = interpreters(), simulate({"dp": 1}, script)[0]
    gc.collect(), gc.collect()  # the first frees autograd's nodes, and the second what they held
    assert [reference() for reference in references] == [None, None]
    assert interpreters() <= before
