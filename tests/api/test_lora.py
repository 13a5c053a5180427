"""A model that PEFT has wrapped."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support.compare import adamw, check
from support.small import EAGER
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.checkpoint.reading import Reader
from meshwright.errors import CheckpointError, InputError
from meshwright.job.simulator import simulate

BATCHES = [token_batch(ragged=True, seed=seed) for seed in range(2)]


def adapted(**options):
    modules = ["q_proj", "v_proj", "down_proj"]
    config = LoraConfig(
        r=4, target_modules=modules, init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return get_peft_model(tiny_model(), config)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2, "tp": 2}, {"sharding_stage": 2}),
        pytest.param({"pp": 2, "dp": 2}, {"micro_batches": 2}, marks=pytest.mark.slow),
        pytest.param({"dp": 2, "tp": 2}, {"mode": "dynamic"}, marks=pytest.mark.slow),
    ],
)
def test_it_matches_one_device_and_spends_nothing_on_frozen_weights(sizes, options):
    def look(run):
        states = run.state_dict()["optimizer"]["state"].values()
        sums = (
            s._sums if s._shard_sums is None else s._shard_sums for s in run._updater.store.storages
        )
        sent = sum(
            e.bytes
            for e in run.collectives()
            if e.phase in ("gradients", "update") and e.axis == "dp"
        )
        return (
            sum(s["exp_avg"].nbytes for s in states),
            sum(s.nbytes for s in sums if s is not None),
            sent,
        )

    trained = sum(weight.nbytes for weight in adapted().parameters() if weight.requires_grad)
    for record in check(sizes, adapted, BATCHES, make_optimizer=adamw, look=look, **options):
        assert min(record.seen) > 0 and max(record.seen) <= 1.1 * trained


def test_its_adapter_exports_and_peft_opens_it(tmp_path):
    def script(mesh):
        model = adapted(modules_to_save=["lm_head"])
        run = mw.distribute(model, adamw(model), BATCHES[0], mesh, strategy=EAGER)
        run(BATCHES[0])
        run.export(tmp_path)
        with pytest.raises(CheckpointError, match="exists already"):
            run.export(tmp_path)
        return run.predict()(BATCHES[1]).logits

    logits = simulate({"tp": 2}, script)[0]
    assert {file.name for file in tmp_path.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    opened = PeftModel.from_pretrained(tiny_model(), tmp_path)
    torch.testing.assert_close(opened(**BATCHES[1]).logits, logits)


def test_a_trained_weight_outside_the_adapter_is_not_left_out(tmp_path):
    model = adapted()
    model.get_base_model().model.norm.weight.requires_grad_()
    run = mw.distribute(model, adamw(model), BATCHES[0], mw.init_mesh(), strategy=EAGER)
    with pytest.raises(CheckpointError, match=r"norm\.weight cannot be exported"):
        run.export(tmp_path)


def in_bf16():
    model = adapted()
    for weight in (weight for weight in model.parameters() if not weight.requires_grad):
        weight.data = weight.data.bfloat16()
    return model


@pytest.mark.parametrize("stage", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_frozen_16_bit_weights_are_kept_once_and_train_as_widened_ones_do(stage, tmp_path):
    strategy = mw.Strategy(precision="bf16", sharding_stage=stage, compile=False)
    models = [[in_bf16(), in_bf16().float()] for _ in range(2)]

    def script(mesh):
        runs = [
            mw.distribute(m, adamw(m), BATCHES[0], mesh, strategy=strategy)
            for m in models[mesh.rank]
        ]
        losses = [[run(batch).item() for batch in BATCHES] for run in runs]
        assert losses[0] == losses[1]
        states = [run.full_state_dict() for run in runs]
        torch.testing.assert_close(*states, rtol=0, atol=0, check_dtype=False)
        runs[0].save(tmp_path)
        frozen = [s for s in runs[0]._updater.store.storages if not s.bucket.types.trained]
        kept = (
            t.untyped_storage() for s in frozen for t in (s.master, s._weights) if t is not None
        )
        return sum({memory.data_ptr(): memory.nbytes() for memory in kept}.values())

    once = sum(weight.nbytes for weight in in_bf16().parameters() if not weight.requires_grad)
    assert simulate({"dp": 2}, script) == [pytest.approx(once / (1 + (stage == 3)), rel=0.01)] * 2
    saved = Reader(tmp_path)
    assert saved.omitted is None
    assert {f"model.{name}" for name, _ in adapted().named_parameters()} <= saved.types.keys()


def test_a_weight_with_no_master_copy_cannot_be_unfrozen_but_a_widened_one_can():
    model, strategy = in_bf16(), mw.Strategy(precision="bf16", compile=False)
    norm, head = model.model.model.norm.float(), model.model.lm_head
    run = mw.distribute(model, adamw(model), BATCHES[0], mw.init_mesh(), strategy=strategy)
    head.requires_grad_(True)
    with pytest.raises(InputError, match=r"lm_head\.weight was frozen and in 16 bits.*\.float\(\)"):
        run(BATCHES[0])
    head.requires_grad_(False)
    before = norm.weight.detach().clone()
    norm.requires_grad_(True)
    run(BATCHES[0])
    assert 0 < (norm.weight - before).abs().max() < 2e-3
