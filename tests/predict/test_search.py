import math
import re
from functools import cache

import pytest
import torch
from support.compare import adamw, check
from support.small import Mlp, OwnStep, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.ir.node import structure
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh
from meshwright.predict.folding import folded
from meshwright.predict.hardware import named

WIDTH, ROWS = 4096, 4096


def cluster(folder, gib, per_host=2):
    lines = (
        "version = 1",
        'base = "h100"',
        f"memory_gib = {gib}",
        f"devices_per_host = {per_host}",
    )
    (folder / "cluster.toml").write_text("\n".join(lines))
    return folder / "cluster.toml"


def wide():
    """Its weights, gradients and Adam's state take 4 GiB."""
    with torch.device("meta"):
        return Mlp(blocks=4, width=WIDTH)


BATCH = (torch.zeros(1, 1).expand(ROWS, WIDTH),) * 2


def search(devices, hardware, **options):
    return mw.search(wide(), BATCH, devices, hardware=hardware, loss_fn=mse, **options)


@cache
def predictor():
    return Predictor.of(
        Specification(wide(), None, mse, None, mw.Strategy(), trains_all=True), BATCH
    )


def test_it_is_as_fast_as_any_usual_layout_that_fits(tmp_path):
    path = cluster(tmp_path, 1.8)
    found = search(4, path)
    assert math.prod(found.mesh.values()) == 4 and found.mesh.get("tp", 1) <= 2
    assert found.peak_memory_bytes <= 0.9 * 1.8 * 2**30
    usual = [
        *(({"dp": 4}, {"sharding_stage": stage}) for stage in range(4)),
        *(({"dp": 2, "tp": 2}, {"sharding_stage": stage}) for stage in range(4)),
        ({"pp": 4}, {"micro_batches": 16}),
        ({"pp": 2, "tp": 2}, {"micro_batches": 8}),
    ]
    previews = (predictor().preview(Mesh.of(sizes), mw.Strategy(**o)) for sizes, o in usual)
    predictions = [predictor().predict(preview, named(path)) for preview in previews]
    assert {prediction.fits for prediction in predictions} == {True, False}
    assert found.step_seconds <= 1.01 * min(p.step_seconds for p in predictions if p.fits)
    assert "Layout 2: It" in str(found)


def test_of_equally_fast_layouts_it_takes_the_one_with_more_room(tmp_path):
    path = cluster(tmp_path, 8)
    free = ("inside_host_gb_per_second", "memory_gb_per_second")
    lines = [*(f"{key} = 1e9" for key in free), "inside_host_microseconds = 0"]
    path.write_text("\n".join([path.read_text(), *lines, "kernel_microseconds = 0"]))
    found = search(2, path, dp=2, recompute="none", micro_batches=1)
    best, *others = found.predictions
    assert best.strategy.sharding_stage > 0 and others
    assert all(
        other.step_seconds == pytest.approx(best.step_seconds, rel=0.005) for other in others
    )
    assert min(p.peak_memory_bytes for p in others) > best.peak_memory_bytes - 0.01 * 8 * 2**30
    assert re.search(r"It is as fast, and takes [\d.]+ .iB more memory", str(found))


def test_it_keeps_what_is_fixed():
    found = search(8, "a100-80gb", mp=2, recompute="full", schedule="gpipe", precision="bf16")
    for each in found.predictions:
        strategy = each.strategy
        assert each.mesh["tp"] == 2 and each.mesh["pp"] > 1
        assert (strategy.recompute, strategy.schedule) == ("full", "gpipe")
        assert strategy.precision == "bf16"


@pytest.mark.slow
def test_where_nothing_fits_it_says_by_how_much_and_how_many_would_do(tmp_path):
    path = cluster(tmp_path, 1.0)
    with pytest.raises(InputError, match=r"GiB more than the 921\.6 MiB") as error:
        search(2, path)
    fewest = int(re.search(r"fewest devices that would do are (\d+)", str(error.value))[1])
    assert search(fewest, path).predictions[0].fits
    with pytest.raises(InputError, match="no layout fits"):
        search(fewest - 2, path)


def test_where_no_number_of_devices_would_do_it_says_so(tmp_path):
    with pytest.raises(InputError, match="More devices would not help"):
        search(2, cluster(tmp_path, 0.01))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 2}, 'Did you mean "micro_batches"'),
        ({"tp": 3}, "no layout of 4 devices has tp=3"),
        ({"tp": 0}, 'axis "tp" has size 0'),
        ({"mode": "lazy"}, "mode is 'lazy'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        search(4, "h100", **options)


def test_an_optimizer_that_needs_whole_tensors_gets_no_zero():
    model = wide()
    optimizer = OwnStep(model.parameters())
    found = mw.search(model, BATCH, 2, hardware="h100", loss_fn=mse, optimizer=optimizer, dp=2)
    assert {each.strategy.sharding_stage for each in found.predictions} == {0}


def test_a_loss_that_couples_rows_gets_no_micro_batches():
    def contrast(output, batch):
        return (output @ output.T).logsumexp(1).mean()

    found = mw.search(wide(), BATCH, 2, hardware="h100", loss_fn=contrast, pp=2)
    assert {each.strategy.micro_batches for each in found.predictions} == {1}


def test_every_rank_gets_one_answer_and_it_is_the_one_device_run(workers):
    def script():
        found = mw.search(Mlp(blocks=4), vectors()[0], loss_fn=mse, compile=False)
        return found.mesh, found.strategy

    (mesh, strategy), other = workers(2).run(script)
    assert (mesh, strategy) == other
    options = {key: value for key, value in vars(strategy).items() if key != "clip_grad_norm"}
    check(mesh, lambda: Mlp(blocks=4), vectors(), loss_fn=mse, **options)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_distribute_warns_before_it_allocates_and_names_a_layout(tmp_path, monkeypatch, mode):
    def stop(*_):
        raise MemoryError

    def script(mesh):
        model, path = wide(), cluster(tmp_path, 3.2)
        monkeypatch.setattr("meshwright.api.distribute.starting_values", lambda *_: {})
        batch = tuple(tensor[:4].clone() for tensor in BATCH)
        mw.distribute(model, adamw(model), batch, mesh, loss_fn=mse, hardware=path, mode=mode)

    monkeypatch.setattr("meshwright.api.distribute.Store", stop)
    message = r"run out of memory: it needs 4\.\d GiB .* This layout fits: --mesh"
    with pytest.warns(MeshwrightWarning, match=message), pytest.raises(MemoryError):
        simulate({"dp": 2}, script)


def graph_of(model, batch, loss_fn=None):
    task = Specification(model, None, loss_fn, None, mw.Strategy(), trains_all=True)
    return Predictor.of(task, batch).captured


def test_a_folded_graph_is_that_of_a_shorter_model():
    short, stand_ins = folded(graph_of(tiny_model(num_hidden_layers=6), token_batch()))
    layers = 6 - len(stand_ins)
    assert layers <= 3
    expected = graph_of(tiny_model(num_hidden_layers=layers), token_batch())
    assert structure(short.nodes) == structure(expected.nodes)


def test_blocks_that_others_read_are_not_folded():
    class Summed(Mlp):
        def forward(self, x, y):
            return torch.stack([x := block(x) for block in self.blocks]).sum(0)

    assert not folded(graph_of(Summed(blocks=6), vectors()[0], mse))[1]


def test_a_model_with_no_repeated_module_is_searched():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
    options = {"loss_fn": mse, "forward_fn": lambda model, batch: model(batch[0])}
    assert mw.search(model, vectors()[0], 2, hardware="h100", pp=2, **options).mesh == {"pp": 2}


def test_it_splits_one_long_sequence():
    with torch.device("meta"):
        model = tiny_model(hidden_size=2048, intermediate_size=8192, use_cache=False)
    found = mw.search(model, token_batch(1, 8192), 2, hardware="h100", tp=1, precision="bf16")
    assert found.mesh == {"cp": 2} and found.predictions[0].traffic["cp"] > 0


def test_it_sends_tokens_where_the_experts_are_the_larger():
    with torch.device("meta"):
        model = tiny_model("mixtral", num_local_experts=8, intermediate_size=1 << 17)
    found = mw.search(model, token_batch(2, 64), 2, hardware="h100", tp=1, pp=1, precision="bf16")
    assert found.mesh == {"ep": 2} and found.predictions[0].traffic["ep"] > 0


@pytest.mark.slow
def test_the_best_layout_with_ep_is_shown_even_where_it_loses(monkeypatch):
    monkeypatch.setattr("meshwright.api.search._FINALISTS", (3, 3))
    with torch.device("meta"):
        model = tiny_model("mixtral", num_hidden_layers=4, num_local_experts=4)
    found = mw.search(model, token_batch(64, 2048), 4, hardware="h100", precision="bf16")
    assert ["ep" in each.mesh for each in found.predictions].count(True) >= 1
    assert "ep" not in found.mesh


def test_named_cuts_may_give_more_stages_than_there_are_blocks():
    cuts = ("blocks.0.down", "blocks.1", "blocks.1.down")
    found = mw.search(Mlp(), vectors()[0], 4, hardware="h100", loss_fn=mse, pipeline_cuts=cuts)
    assert found.mesh["pp"] * found.strategy.virtual_stages == 4


def test_a_dynamic_model_that_cannot_be_captured_is_told_to_give_a_mesh():
    def branching(model, batch):
        return model(batch[0]).sum() if model(batch[0]).sum() > 0 else None

    with pytest.raises(InputError, match="Give this model a mesh of your own choice"):
        mw.search(Mlp(), vectors()[0], 2, hardware="h100", forward_fn=branching, mode="dynamic")
