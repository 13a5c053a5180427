"""Both modes and all five axes on a CUDA device, against plain PyTorch on the CPU."""

import math
from functools import partial

import pytest
import torch
from emulated.waits import counting_host_waits
from support.compare import (
    adamw,
    assert_same_run,
    assert_tensors_match,
    check,
    distance,
    on_mesh,
    on_one_device,
    sgd,
)
from support.cuda import COMPILED, only_emulated, only_on_a_gpu
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.eager import assert_same_model
from support.marked import MEGATRON, llama, mark_llama
from support.marked import batches as marked_batches
from support.multimodal import image_batch, vision_language_model
from support.small import Mlp
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.predict import calibration

pytestmark = pytest.mark.cuda
MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])
BATCHES = [token_batch(4, 16, seed, ragged=True) for seed in range(2)]
mixtral = partial(tiny_model, "mixtral", num_local_experts=4)
LAYOUTS = {
    "dp, ZeRO-1": ({"dp": 2}, tiny_model, {"sharding_stage": 1, "make_optimizer": adamw}),
    "dp, ZeRO-2": ({"dp": 2}, tiny_model, {"sharding_stage": 2, "micro_batches": 2, "clip": 0.5}),
    "dp x tp, ZeRO-3": (
        {"dp": 2, "tp": 2},
        tiny_model,
        {"sharding_stage": 3, "sequence_parallel": True},
    ),
    "pp, tied": (
        {"pp": 2},
        partial(tiny_model, tie_word_embeddings=True),
        {"micro_batches": 2, "recompute": "full"},
    ),
    "cp": ({"cp": 2}, tiny_model, {}),
    "ep": ({"ep": 2}, mixtral, {}),
}


def check_on_cuda(*arguments, mode="static", **options):
    compile = COMPILED and mode == "static"
    return check(*arguments, device="cuda", mode=mode, compile=compile, **options)


def on_cuda(sizes, make_model, batches, mode="static", **options):
    options |= {"mode": mode, "compile": COMPILED and mode == "static"}
    return simulate(
        sizes, lambda mesh: on_mesh(mesh, make_model, batches, **options), device="cuda"
    )


@MODES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_axis_trains_as_one_cpu_does(layout, mode):
    sizes, make_model, options = LAYOUTS[layout]
    check_on_cuda(sizes, make_model, BATCHES, mode=mode, **options)


@pytest.mark.parametrize("padded", [False, True])
def test_the_mesh_of_a_process_is_on_its_device(padded):
    def look(run):
        return run._engine.compiler.compilations

    batches = [token_batch(8, 32, seed, padded=padded) for seed in range(3)]
    mesh = mw.init_mesh(dp=1)
    assert mesh.device.type == "cuda"
    record = on_mesh(mesh, tiny_model, batches, compile=COMPILED, look=look)
    assert (record.seen > 0) == COMPILED
    assert_same_run([record], on_one_device(tiny_model, batches))


@MODES
def test_a_model_and_batches_that_are_on_the_device_already(mode):
    batches = [{name: tensor.cuda() for name, tensor in batch.items()} for batch in BATCHES]
    records = on_cuda({"tp": 2}, lambda: tiny_model().cuda(), batches, mode)
    assert_same_run(records, on_one_device(tiny_model, BATCHES))


@MODES
def test_a_dit_trains_as_on_one_cpu(mode, monkeypatch):
    # By default cuDNN rounds the operands of an fp32 convolution to 10 bits.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    batches = [latent_batch(seed, 4) for seed in range(2)]
    check_on_cuda({"tp": 2}, tiny_dit, batches, mode=mode, **DIFFUSION)


@MODES
@pytest.mark.filterwarnings("ignore:attention with dropout")
def test_dropout_has_the_masks_of_one_cpu(mode):
    rates = dict.fromkeys(("resid_pdrop", "attn_pdrop", "embd_pdrop"), 0.1)
    make_model = partial(tiny_model, "gpt2", use_cache=False, **rates)
    (expected,) = simulate({"dp": 1}, lambda mesh: on_mesh(mesh, make_model, BATCHES))
    assert_same_run(on_cuda({"tp": 2}, make_model, BATCHES, mode, recompute="full"), expected)
    assert expected.losses != on_one_device(lambda: make_model().eval(), BATCHES).losses


@MODES
@pytest.mark.parametrize(
    ("architecture", "dtype", "autocast"),
    [("llama", "bf16", False), ("gpt2", "bf16", False), ("llama", "fp16", True)],
)
def test_16_bits_are_as_close_to_fp32_as_they_are_in_plain_pytorch(
    architecture, dtype, autocast, mode
):
    low = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    make_model = partial(tiny_model, architecture)

    def forward(model, batch):
        batch = {name: tensor.cuda() for name, tensor in batch.items()}
        weights = {name: w if autocast else w.to(low) for name, w in model.named_parameters()}
        with torch.autocast("cuda", low, enabled=autocast):
            return torch.func.functional_call(model, weights, (), batch)

    def error(record):
        pairs = ((record.gradients[0][name], g) for name, g in exact.gradients[0].items())
        return math.hypot(*(distance(*pair) for pair in pairs))

    exact = on_one_device(make_model, BATCHES[:1])
    plain = on_one_device(lambda: make_model().cuda(), BATCHES[:1], forward_fn=forward)
    options = {"precision": dtype, "autocast": autocast, "sharding_stage": 2}
    for record in on_cuda({"dp": 2}, make_model, BATCHES[:1], mode, **options):
        assert 0 < error(record) <= 2 * error(plain)
        assert record.losses == pytest.approx(exact.losses, rel=torch.finfo(low).eps)


def test_marked_tensors_train_as_on_one_cpu():
    reference = llama()
    optimizer = sgd(reference)
    for batch in marked_batches(2):
        optimizer.zero_grad()
        reference(**batch).loss.backward()
        optimizer.step()

    def script(mesh):
        model, stages = mark_llama(llama(), mesh)
        optimizer = mw.shard_optimizer(sgd(model), mw.ShardingStage1("dp", mesh))
        for batch in mw.shard_dataloader(list(marked_batches(2)), stages, shard_dims="dp"):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        assert all(parameter.is_cuda for parameter in model.parameters())
        assert_same_model(model, reference)

    simulate({"pp": 2, "dp": 2, "tp": 2}, script, device="cuda")


@only_emulated
@pytest.mark.parametrize("stage", [0, 3])
def test_a_later_step_of_your_own_loop_does_not_wait_for_the_device(stage):
    def make_model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(7, 6), Mlp())

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()

    def script(mesh):
        model, reference, ids = make_model(), make_model(), torch.arange(12).view(4, 3) % 6
        config = {"dp_config": {"sharding_level": stage}}
        ours, theirs = mw.parallelize(model, sgd(model), mesh, config), (reference, sgd(reference))
        rows = mw.reshard(ids, mesh, [mw.Shard(0)])
        for _ in range(4):
            step(*theirs, ids)
            with counting_host_waits() as waits:
                step(*ours, rows)
            mesh.transport.largest(0)
        assert_same_model(model, reference)
        return waits

    assert not any(simulate({"dp": 2}, script, device="cuda"))


def test_a_marked_model_goes_static():
    def loss_fn(output, labels):
        return torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), labels)

    def script(mesh):
        config = {"mp_config": {"parallelize_plan": MEGATRON}}
        model, optimizer = mw.parallelize(model := llama(), sgd(model), mesh, config)
        run = mw.to_static(model, pairs, loss_fn, optimizer, mw.Strategy(compile=COMPILED))
        return [run(*pair).item() for pair in pairs], run.full_state_dict()

    pairs = [(batch["input_ids"], batch["labels"]) for batch in marked_batches(2)]
    expected = on_one_device(
        llama, pairs, sgd, lambda out, pair: loss_fn(out, pair[1]), lambda m, pair: m(pair[0])
    )
    for losses, weights in simulate({"tp": 2}, script, device="cuda"):
        assert losses == pytest.approx(expected.losses, rel=1e-5)
        assert_tensors_match(weights, expected.weights)


def test_simulated_ranks_have_generators_of_their_own():
    def script(mesh):
        torch.manual_seed(0)
        mesh.transport.all_gather_object(None)
        return torch.rand(4, device="cuda").tolist()

    first, second = simulate({"dp": 2}, script, device="cuda")
    assert first == second


@only_on_a_gpu
def test_a_gpu_is_measured():
    hardware = calibration.local(torch.device("cuda", 0), 1, lambda _: "aten")
    assert hardware.device == "cuda" and hardware.memory_gib > 1


def test_a_tower_and_a_selection_read_a_batch_that_is_on_the_host():
    def loss_fn(output, batch):
        labels = batch["labels"][:, 1:].to(output.logits.device)
        return torch.nn.functional.cross_entropy(
            output.logits[:, :-1][labels > 0], labels[labels > 0]
        )

    make_model = partial(vision_language_model, "llava")
    batches = [image_batch(make_model(), (2, 0, 1, 3))]
    check_on_cuda({"dp": 2}, make_model, batches, loss_fn=loss_fn, micro_batches=2)
