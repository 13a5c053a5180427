"""The same marked script, in the user's own loop and after `to_static`."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import Record, assert_same_run, on_one_device, sgd
from support.marked import MEGATRON, batches, llama, mark_llama
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.job.simulator import simulate


def next_token_loss(output, labels):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def pairs(count=3):
    return [(batch["input_ids"], batch["labels"]) for batch in batches(count)]


def reference(make_model, data, loss):
    return on_one_device(
        make_model, data, sgd, lambda out, b: loss(out, b[1]), lambda model, b: model(b[0]), 0.5
    )


def train(mode, model, optimizer, loader, loss, **strategy):
    record = Record()
    if mode == "static":
        options = mw.Strategy(**{"compile": False, **strategy}, clip_grad_norm=0.5)
        record.seen = run = mw.to_static(model, loader, loss, optimizer, options)
    for x, y in loader:
        if mode == "static":
            record.losses.append(run(x, y).item())
            record.norms.append(run.grad_norm.item())
            record.gradients.append(run.full_gradients())
            continue
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        record.losses.append(value.item())
        record.norms.append(mw.clip_grad_norm_(model.parameters(), 0.5).item())
        record.gradients.append({n: whole(p.grad) for n, p in model.named_parameters()})
        optimizer.step()
    state = run.full_state_dict() if mode == "static" else model.state_dict()
    record.weights = {name: whole(tensor) for name, tensor in state.items()}
    return record


def whole(tensor):
    return (
        (mw.unshard_dtensor(tensor) if hasattr(tensor, "placements") else tensor).detach().clone()
    )


@pytest.mark.parametrize(
    "tied", [pytest.param(False, marks=pytest.mark.slow), True], ids=["untied", "tied"]
)
def test_one_marked_llama_script_matches_one_device_in_both_modes(workers, tied):
    def script(mode):
        mesh = mw.init_mesh(dp=2, tp=2, pp=2)
        model, stages = mark_llama(llama(tie_word_embeddings=tied), mesh)
        loader = mw.shard_dataloader(pairs(), stages, shard_dims="dp")
        optimizer = mw.shard_optimizer(sgd(model))
        record = train(mode, model, optimizer, loader, next_token_loss, micro_batches=2)
        if mode == "static":
            record.seen = {e.kind for e in record.seen.collectives() if ".layers." in e.module}
            assert {"all_gather", "reduce_scatter"} <= record.seen
        return record

    expected = reference(lambda: llama(tie_word_embeddings=tied), pairs(), next_token_loss)
    for mode in ("dynamic", "static"):
        assert_same_run(workers(8).run(script, mode), expected)


@pytest.mark.parametrize(("level", "schedule"), [(0, "gpipe"), (1, "zero_bubble"), (3, "1f1b")])
def test_a_parallelized_model_compiles(level, schedule):
    config = {
        "dp_config": {"sharding_level": level},
        "mp_config": {"parallelize_plan": MEGATRON},
        "pp_config": {"split_spec": "model.layers"},
    }

    def script(mesh):
        model = llama(tie_word_embeddings=True)
        model, optimizer = mw.parallelize(model, sgd(model), mesh, config)
        record = train(
            "static", model, optimizer, pairs(), next_token_loss, micro_batches=2, schedule=schedule
        )
        assert ("reduce_scatter", "dp") in {
            (e.kind, e.axis) for e in record.seen.collectives()
        } or not level
        return record

    expected = reference(lambda: llama(tie_word_embeddings=True), pairs(), next_token_loss)
    assert_same_run(simulate({"pp": 2, "dp": 2, "tp": 2}, script), expected)


class Chain(nn.Module):
    """Three layers, each with a mark for its weight and one for its input."""

    def __init__(self, marks=None):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(6, 6) / 2 for _ in range(3))
        self.gain = nn.Parameter(torch.rand(6) + 0.5)  # never marked, and read by every layer
        self.marks = marks
        for index, (mesh, weight, _) in enumerate(marks or ()):
            self.weights[index] = mw.shard_tensor(self.weights[index], mesh, weight)

    def forward(self, x):
        skip = None
        for index, weight in enumerate(self.weights):
            x = self.moved(x, index)
            x = torch.tanh(x @ weight) * self.gain
            skip = x if skip is None else skip
        return x + self.moved(skip, 2)

    def moved(self, x, index):
        return mw.reshard(x, self.marks[index][0], self.marks[index][2]) if self.marks else x


def vectors(rows=5):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(2, rows, 6, generator=generator)) for _ in range(3)]


CHAINS = {
    "apart": lambda m: [
        (m[0], [Shard(1)], []),
        (m[1], [Shard(0)], [Shard(1)]),
        (m[1], [], [Shard(0)]),
    ],
    "returning": lambda m: [
        (m[0], [Shard(1)], []),
        (m[1], [], [Shard(0)]),
        (m[0], [Shard(0)], [Partial()]),
    ],
    "overlapping": lambda m: [
        (m[0], [Shard(0)], []),
        (m[:, 1], [Shard(1)], []),
        (m[1], [], [Shard(1)]),
    ],
    "nested": lambda m: [
        (m, [Shard(0), Shard(0)], [Shard(0)]),
        (m[1, 1], [], []),
        (m, [Replicate(), Shard(1)], [Shard(0), Shard(0)]),
    ],
}


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("chain", CHAINS)
def test_marks_may_visit_meshes_in_any_order(chain, micro_batches):
    def script(mesh):
        model = Chain(CHAINS[chain](mesh))
        optimizer = mw.shard_optimizer(sgd(model))
        record = train(
            "static", model, optimizer, vectors(), F.mse_loss, micro_batches=micro_batches
        )
        torch.testing.assert_close(whole(model.weights[0]), record.weights["weights.0"])
        return record

    assert_same_run(simulate({"dp": 2, "tp": 2}, script), reference(Chain, vectors(), F.mse_loss))


@pytest.mark.parametrize("mode", ["dynamic", "static"])
@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "sequence"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_norms_keep_the_split_of_the_leading_dimensions(norm, dim, mode):
    data = [tuple(torch.randn(2, 3, 5, 6, generator=torch.Generator().manual_seed(0)))] * 2

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 6), norm(6))

    def script(mesh):
        model = mw.shard_layer(build(), mesh)
        model[1].register_forward_pre_hook(lambda _, args: mw.reshard(args[0], mesh, [Shard(dim)]))
        record = train(mode, model, mw.shard_optimizer(sgd(model)), data, F.mse_loss)
        if mode == "static":
            statistic = [3, 5, 1]
            statistic[dim] = [[2, 1], [3, 2]][dim][mesh.rank]
            assert f"float32{statistic}" in record.seen.dist_main_program()
            assert "float32[3, 5, 1]" in record.seen.serial_main_program()
        return record

    assert_same_run(simulate({"tp": 2}, script), reference(build, data, F.mse_loss))


class Mapped(nn.Module):
    def __init__(self, mesh=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = (nn.Parameter(torch.randn(n, m) / 2) for n, m in ((6, 5), (5, 6)))
        self.mlp = lambda x, a, b: torch.tanh(x @ a) @ b
        if mesh:
            self.first = mw.shard_tensor(self.first, mesh, [Replicate(), Shard(1)])
            self.second = mw.shard_tensor(self.second, mesh, [Replicate(), Shard(0)])
            inputs = [[Shard(0), Replicate()], None, None]
            self.mlp = mw.local_map(self.mlp, [Shard(0), Partial()], inputs, reshard_inputs=True)

    def forward(self, x):
        return self.mlp(x, self.first, self.second).sin()


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_local_map_gives_the_gradients_of_one_device(mode):
    def script(mesh):
        model = Mapped(mesh)
        return train(mode, model, mw.shard_optimizer(sgd(model)), vectors(), F.mse_loss)

    assert_same_run(simulate({"dp": 2, "tp": 2}, script), reference(Mapped, vectors(), F.mse_loss))


def test_the_mode_follows_from_what_is_given_and_the_loader_is_not_used_up():
    x, y = vectors()[0]

    def script(mesh):
        generator = torch.Generator().manual_seed(3)
        loader = DataLoader(TensorDataset(x, y), 3, shuffle=True, generator=generator)
        before = generator.get_state()
        options = mw.Strategy(compile=False)
        evaluating = mw.to_static(Chain(CHAINS["apart"](mesh)), loader, F.mse_loss, None, options)
        assert torch.equal(generator.get_state(), before)
        torch.testing.assert_close(evaluating(x, y), F.mse_loss(Chain()(x), y))
        predicting = mw.to_static(Chain(CHAINS["apart"](mesh)), input_spec=[x], strategy=options)
        torch.testing.assert_close(predicting(x), Chain()(x))
        for run, mode in ((evaluating, "train"), (predicting, "eval")):
            with pytest.raises(ValueError, match=f"{mode} mode needs"):
                getattr(run, mode)()
        with pytest.raises(ValueError, match="1 inputs and then 1 labels"):
            evaluating(x, y, y)

    simulate({"dp": 2, "tp": 2}, script)


def test_mixing_meshes_is_refused_on_every_rank():
    def script(mesh):
        marks = [(mesh[0], [], []), (mesh[1], [], []), (mesh[1], [], [])]
        model = Chain(marks)
        model.marks = [marks[0]] * 3
        with pytest.raises(mw.InputError, match=r"mixes .* with weights\.1 .* `reshard`"):
            mw.to_static(model, vectors(), F.mse_loss, sgd(model))

    simulate({"dp": 2, "tp": 2}, script)
