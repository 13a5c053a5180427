"""Pipeline schedules in the user's own loop."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_same, assert_same_model, refusal
from torch import nn

import meshwright as mw
from meshwright import Replicate, Shard
from meshwright.dynamic import lockstep
from meshwright.job.simulator import simulate

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline_llama.py"


def blocks(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(count)))


def staged(model, mesh):
    meshes = [mesh.get_mesh_with_dim("pp", i % mesh.shape[0]) for i in range(len(model))]
    parts = map(mw.shard_layer, model, meshes)
    return [mw.PipelineStage(part, index, len(model)) for index, part in enumerate(parts)]


def data(rows):
    return torch.randn(2, rows, 6, generator=torch.Generator().manual_seed(rows)).unbind()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)


def trains_as_one_device(mesh, kind, count, sharding, rows, steps=2):
    model, reference = blocks(count), blocks(count)
    stages, (x, y) = staged(model, mesh), data(rows)
    optimizer, plain = mw.shard_optimizer(sgd(model), sharding), sgd(reference)
    schedule, losses = kind(stages, 4, F.mse_loss), []
    batches = mw.shard_dataloader([(x, y)] * steps, [mesh[0], mesh[1]], shard_dims="dp")
    for inputs, labels in batches:
        optimizer.zero_grad(), plain.zero_grad()
        loss = schedule.step(inputs, target=labels, losses=losses)
        expected = F.mse_loss(reference(x), y)
        expected.backward()
        optimizer.step(), plain.step()
        assert_same(loss, expected.detach())
    assert_same_model(model, reference)
    assert len(losses) == 4 and loss.process_mesh == mesh[1]
    assert [part[0].weight.grad.process_mesh for part in model] == [s.mesh for s in stages]
    with torch.no_grad():
        assert_same(schedule.step(inputs, target=labels), F.mse_loss(reference(x), y))


@pytest.mark.parametrize(
    ("kind", "count", "sharding", "rows"),
    [
        (mw.ScheduleFThenB, 2, mw.ShardingStage1(), 8),
        (mw.Schedule1F1B, 2, mw.ShardingStage3(), 7),
        (mw.ScheduleVPP, 4, mw.ShardingStage2(), 8),
    ],
)
def test_a_schedule_trains_as_one_device(kind, count, sharding, rows):
    mw.simulate({"pp": 2, "dp": 2}, lambda m: trains_as_one_device(m, kind, count, sharding, rows))


@pytest.mark.cuda
def test_a_schedule_trains_as_one_device_on_cuda():
    def script(mesh):
        trains_as_one_device(mesh, mw.Schedule1F1B, 2, mw.ShardingStage1(), 8)

    simulate({"pp": 2, "dp": 2}, script, device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [(mw.Schedule1F1B, 2), (mw.ScheduleVPP, 4)])
def test_a_schedule_trains_as_one_device_on_real_processes(workers, kind, count):
    workers(4).run(
        lambda: trains_as_one_device(
            mw.init_mesh(pp=2, dp=2), kind, count, mw.ShardingStage2(), 8, steps=5
        )
    )


@pytest.mark.parametrize(
    ("kind", "orders"),
    [(mw.ScheduleFThenB, ["FFFFBBBB"] * 2), (mw.Schedule1F1B, ["FFBFBFBB", "FBFBFBFB"])],
)
def test_the_passes_come_in_order_and_no_row_moves_along_dp(kind, orders):
    def script(mesh):
        model, seen = blocks(2), ["", ""]

        def note(stage, letter):
            seen[stage] += letter

        def watch(module, inputs, output):
            stage = list(model).index(module)
            assert (output.shape[0], output.placements) == (2, (Shard(0),))
            note(stage, "F")
            output.register_hook(lambda _: note(stage, "B"))

        schedule = kind(staged(model, mesh), 4, F.mse_loss)
        for part in model:
            part.register_forward_hook(watch)
        x, y = (mw.shard_tensor(t, mesh[i], [Shard(0)]) for i, t in enumerate(data(8)))
        with mw.record_collectives(mesh) as traffic:
            schedule.step(x, target=y)
        assert sorted(e.kind for e in traffic if e.bytes != 4) == ["receive"] * 4 + ["send"] * 4
        return seen

    assert mw.simulate({"pp": 2, "dp": 2}, script) == [orders] * 4


def test_after_the_first_steps_the_hosts_meet_once_a_step_and_report_a_bad_label(monkeypatch):
    def script(mesh):
        model, meetings = blocks(2), []
        schedule = mw.Schedule1F1B(staged(model, mesh), 4, F.cross_entropy)
        optimizer, x, labels = mw.shard_optimizer(sgd(model)), data(4)[0], torch.arange(4)
        for _ in range(lockstep.FIRST_STEPS):
            schedule.step(x, target=labels)
            optimizer.step()
        largest = mesh.transport.largest
        monkeypatch.setattr(mesh.transport, "largest", lambda *n: meetings.append(n) or largest(*n))
        wrong = mw.shard_tensor(labels + 3, mesh[1], [])
        meetings.clear()
        refusal(lambda: schedule.step(x, target=wrong))
        return len(meetings)

    assert mw.simulate({"pp": 2}, script) == [1, 1]


def test_several_tensors_cross_a_stage_and_the_inputs_get_gradients():
    def parts(model, scale):
        return [
            lambda x, *, shift: (model[0](x + shift), scale * 2, x > 0, "word"),
            lambda hidden, factor, mask, word: model[1](hidden * factor) * mask,
        ]

    def total(output, target):
        return F.mse_loss(output, target["y"], reduction="sum") / target["count"]

    def inputs():
        return data(5)[0].clone().requires_grad_(), torch.ones(6, requires_grad=True)

    reference, (plain_x, plain_scale) = blocks(2), inputs()
    first, second = parts(reference, plain_scale)
    target = {"y": data(5)[1], "count": torch.tensor(7.0)}
    expected = total(second(*first(plain_x.exp(), shift=0.5)), target)
    expected.backward()

    def script(mesh):
        model, (x, scale) = blocks(2), inputs()
        staged(model, mesh)
        x = mw.shard_tensor(x, mesh[0], [Replicate()])
        stages = [mw.PipelineStage(f, i, 2, mesh[i]) for i, f in enumerate(parts(model, scale))]
        schedule = mw.Schedule1F1B(stages, 3, total, scale_grads=False)
        assert_same(schedule.step(x.exp(), shift=0.5, target=target), expected.detach())
        assert_same_model(model, reference)
        assert_same(x.grad, plain_x.grad)
        assert_same(scale.grad, plain_scale.grad)

    mw.simulate({"pp": 2, "tp": 2}, script)


def test_each_micro_batch_and_step_has_its_own_dropout_mask():
    def script(mesh):
        model, masks = blocks(2), []
        model[1].append(nn.Dropout())
        model[1].register_forward_hook(lambda _, __, output: masks.append(output == 0))
        schedule = mw.Schedule1F1B(staged(model, mesh), 2, F.mse_loss)
        for _ in range(2):
            schedule.step(data(8)[0], target=data(8)[1])
        return len({str(mask.tolist()) for mask in masks})

    assert mw.simulate({"pp": 2}, script) == [4, 4]


def test_what_a_schedule_refuses():
    def script(mesh):
        stages, (x, y) = staged(blocks(2), mesh), data(4)
        refusal(lambda: mw.Schedule1F1B(stages[mesh.rank], 2, F.mse_loss), "all stages")
        refusal(lambda: mw.Schedule1F1B(stages, 0, F.mse_loss), "n_microbatches")
        refusal(lambda: mw.ScheduleVPP(stages, 2, F.mse_loss), "2 stages on 2 meshes")
        refusal(lambda: mw.ScheduleVPP(staged(blocks(4), mesh), 5, F.mse_loss), "multiple of 2")
        refusal(lambda: mw.PipelineStage(nn.Linear(2, 2), 0, 2), "mesh=")
        refusal(lambda: mw.Schedule1F1B(stages, 5, F.mse_loss).step(x, target=y), "4 rows")
        refusal(lambda: mw.Schedule1F1B(stages, 2, F.mse_loss).step(x, target=y[:3]), "3 and 4")
        refusal(lambda: mw.Schedule1F1B(stages, 1, torch.sub).step(x, target=y), "loss_fn gives")

    mw.simulate({"pp": 2}, script)


@pytest.mark.slow
def test_the_example_trains_as_the_plain_llama():
    names = mw.simulate(8, EXAMPLE)[0]
    torch.manual_seed(0)
    model = names["LlamaForCausalLM"](names["config"])
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in names["losses"]:
        optimizer.zero_grad()
        logits = model(names["tokens"][:, :-1]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), names["next_tokens"].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    assert names["losses"] == pytest.approx(expected, rel=1e-5)
    assert expected[-1] < 0.8 * expected[0]
    weight = names["parts"][1].lm_head.weight
    state = names["optimizer"].state[weight]["exp_avg"]
    assert (weight.process_mesh, state.placements) == (names["meshes"][1], (Shard(1), Shard(0)))


def test_a_weight_that_two_stages_share_gets_both_gradients():
    def tied():
        model = blocks(2)
        model[1][0].weight = model[0][0].weight
        return model

    reference, (x, y) = tied(), data(4)
    F.mse_loss(reference(x), y).backward()

    def script(mesh):
        config = {"pp_config": {"split_spec": {"0": mw.SplitPoint.END}}}
        model = mw.parallelize(tied(), None, mesh, config)[0]
        stages = [mw.PipelineStage(part, i, 2, mesh[i]) for i, part in enumerate(model)]
        mw.Schedule1F1B(stages, 2, F.mse_loss).step(x, target=y)
        assert_same_model(model, reference)

    mw.simulate({"pp": 2, "dp": 2}, script)
