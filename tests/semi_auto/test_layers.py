"""An unmodified transformers model, marked through `shard_layer` and through `parallelize`."""

from collections import Counter

import pytest
import torch
from support.eager import assert_same, assert_same_model, refusal
from support.marked import MEGATRON, batches, llama, mark_llama
from torch import nn

import meshwright as mw
from meshwright import Replicate, Shard
from meshwright.job.simulator import simulate


def train(model, optimizer, loader, clip):
    record = []
    for batch in loader:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        record += [loss.item(), clip(model.parameters(), 0.5).item()]
        optimizer.step()
    return record


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)


def assert_trains_as_one_device(model, optimizer, loader, reference):
    expected = train(reference, sgd(reference), batches(3), nn.utils.clip_grad_norm_)
    assert train(model, optimizer, loader, mw.clip_grad_norm_) == pytest.approx(expected, rel=1e-5)
    assert_same_model(model, reference)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_a_marked_llama_on_dp_tp_pp_with_a_split_sequence_matches_one_device(workers, tied):
    def script():
        mesh = mw.init_mesh(dp=2, tp=2, pp=2)
        model, stages = mark_llama(llama(tie_word_embeddings=tied), mesh)
        loader = mw.shard_dataloader(list(batches(3)), stages, ["input_ids", "labels"], "dp")
        optimizer = mw.shard_optimizer(sgd(model))
        with mw.record_collectives(mesh) as traffic:
            assert_trains_as_one_device(model, optimizer, loader, llama(tie_word_embeddings=tied))
        held = sum(parameter.to_local().numel() for parameter in model.parameters())
        assert held < 0.32 * sum(parameter.numel() for parameter in model.parameters())
        return {e.kind for e in traffic if ".layers." in e.module}

    assert workers(8).run(script) == [{"all_gather", "reduce_scatter", "send", "receive"}] * 8


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize(
    "split_spec", ["model.layers", {"model.layers.0": mw.SplitPoint.END}], ids=["even", "named"]
)
def test_parallelize_matches_one_device(level, split_spec):
    plan = {
        **MEGATRON,
        "model.embed_tokens": [mw.RowWiseParallel(), mw.SequenceParallelBegin()],
        "lm_head": [mw.ColWiseParallel(), mw.SequenceParallelEnd()],
    }
    config = {
        "dp_config": {"sharding_level": level},
        "mp_config": {"parallelize_plan": plan},
        "pp_config": {"split_spec": split_spec, "global_spec": "model.rotary_emb"},
    }

    def script(mesh):
        mw.set_mesh(mesh)
        model = llama(tie_word_embeddings=True)
        model, optimizer = mw.parallelize(model, sgd(model), config=config)
        homes = [layer.mlp.up_proj.weight.process_mesh for layer in model.model.layers]
        assert homes == [mesh[0], mesh[1]]
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_trains_as_one_device(model, optimizer, batches(3), llama(tie_word_embeddings=True))

    simulate({"pp": 2, "dp": 2, "tp": 2}, script)


def test_a_marked_llama_block_has_megatrons_collectives():
    def script(mesh):
        model, _ = mw.parallelize(
            llama(3), None, mesh, {"mp_config": {"parallelize_plan": MEGATRON}}
        )
        with mw.record_collectives(mesh) as traffic:
            model(**next(batches(1))).loss.backward()
        assert max(exchange.bytes for exchange in traffic) == 5 * 7 * 32 * 4  # never the logits
        return Counter((e.kind, e.phase) for e in traffic if "layers.1" in e.module)

    expected = {("all_reduce", "forward"): 2, ("all_reduce", "backward"): 2}
    assert simulate({"tp": 2}, script) == [expected] * 2


def test_each_plan_leaves_the_layout_that_it_names():
    def script(mesh):
        def build():
            torch.manual_seed(0)
            return nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))

        def input_hook(process_mesh):
            return lambda _, args: mw.reshard(args[0], process_mesh, [Shard(0)])

        def output_hook(process_mesh):
            return lambda _, args, output: mw.reshard(output, process_mesh, [Shard(2)])

        plan = {
            "0": mw.ColWiseParallel(gather_output=True),
            "1": mw.RowWiseParallel(is_input_parallel=False),
            "2": mw.SequenceParallelEnable(),
            "3": mw.SequenceParallelDisable(need_transpose=False),
            "4.weight": mw.ColWiseParallel(),
            "5": [mw.PrepareLayerInput(input_hook), mw.PrepareLayerOutput(output_hook)],
        }
        model, _ = mw.parallelize(build(), None, mesh, {"mp_config": {"parallelize_plan": plan}})
        seen = []
        for layer in model:
            layer.register_forward_hook(
                lambda _, args, out: seen.append(
                    tuple(getattr(t, "placements", [None])[0] for t in (args[0], out))
                )
            )
        x = torch.ones(3, 5, 6).cumsum(1)
        assert_same(model(x), build()(x))
        assert (model[4].weight.placements, model[4].bias.placements) == (
            (Shard(0),),
            (Replicate(),),
        )
        assert seen == [
            (None, Replicate()),
            (Shard(2), mw.Partial()),
            (Shard(1), Replicate()),
            (Replicate(), Shard(0)),
            (Shard(0), Shard(2)),
            (Shard(0), Shard(2)),
        ]

    simulate({"tp": 2}, script)


def test_shard_layer_replicates_the_rest_and_hooks_the_ends():
    def script(mesh):
        def build():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))

        reference, x = build(), torch.randn(5, 4)
        model = mw.shard_layer(
            build(),
            mesh,
            input_fn=lambda inputs, mesh: [mw.reshard(inputs[0], mesh, [Shard(0)])],
            output_fn=lambda output, mesh: mw.unshard_dtensor(output),
        )
        torch.testing.assert_close(model(x), reference(x))
        for name, tensor in reference.state_dict().items():
            assert model.state_dict()[name].placements == (Replicate(), Replicate())
            assert_same(model.state_dict()[name], tensor, name)

    simulate({"dp": 2, "tp": 2}, script)


def test_bad_plans_are_refused_by_name():
    def script(mesh):
        def apply(plan=None, on=mesh[0], **config):
            config = {"mp_config": {"parallelize_plan": plan}} if plan else config
            return lambda: mw.parallelize(llama(1, tie_word_embeddings=True), None, on, config)

        column, row = mw.ColWiseParallel(), mw.RowWiseParallel()
        refusal(apply({"model.layer.*.up_proj_": column}), "up_proj_", "matches no module")
        refusal(apply({"*.up_proj": column}), "not a regular expression")
        refusal(apply({"model.norm": column}), "model.norm", "LlamaRMSNorm")
        refusal(apply({"lm_head": "column"}), "lm_head", "ColWiseParallel()")
        refusal(
            apply({".*up_proj": column, ".*mlp.*_proj": row}), "mlp.up_proj.weight", "contradict"
        )
        tied = {"lm_head": column, "model.embed_tokens": column}
        refusal(apply(tied), "lm_head.weight", "model.embed_tokens.weight", "contradict")
        refusal(apply(MEGATRON, on=mesh), "pp_config")
        refusal(apply(MEGATRON, on=None), "set_mesh")
        refusal(apply(on=mesh, pp_config={"split_spec": "model.layers"}), "2 pipeline", "1 layers")
        refusal(apply(ep_config={}), "ep_config")
        refusal(apply(dp_config={"sharding_level": 4}), "sharding_level")
        refusal(apply(dp_config={"sharding_level": 1}), "needs the optimizer")

        def mark(name, module, mesh):
            if isinstance(module, nn.Linear):
                module.weight = mw.shard_tensor(module.weight, mesh, [Shard(2)])

        return refusal(
            lambda: mw.shard_layer(llama(1), mesh, mark), "self_attn.q_proj", "dimension 2"
        )

    assert all(simulate({"pp": 2, "tp": 1}, script))
