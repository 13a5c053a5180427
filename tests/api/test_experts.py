"""Mixtures of experts, unmodified."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import adamw, assert_same_run, check, on_mesh
from support.small import EAGER, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import moe

import meshwright as mw
from meshwright.api.preview import preview
from meshwright.backends.cpu.backend import CpuBackend
from meshwright.errors import ShardingError
from meshwright.ir.experts import routed_mm
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh
from meshwright.program import program as code
from meshwright.program.traffic import Traffic
from meshwright.runtime import inductor

SLOW = pytest.mark.slow
BATCHES = [token_batch(ragged=True), token_batch(5, seed=1, padded=True)]
SIZES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "v_head_dim": 16,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
    },
}


def experts(architecture="mixtral", **changes):
    return tiny_model(architecture, **SIZES[architecture] | changes)


def expert_elements(run):
    held = run._updater.handles.items()
    return sum(weight.numel() for name, weight in held if ".experts." in name)


def leaves_an_expert_idle(model, batch):
    loads = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda m, args: loads.append(len(args[1].unique()) < len(m.down_proj))
            )
    model(**batch)
    return any(loads)


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("mixtral", {"dp": 2, "ep": 2}),
        ("deepseek_v3", {"pp": 2, "ep": 2}),
        pytest.param("mixtral", {"pp": 2, "ep": 2}, marks=SLOW),
        pytest.param("qwen3_moe", {"dp": 2, "ep": 2}, marks=SLOW),
        pytest.param("qwen3_moe", {"pp": 2, "ep": 2}, marks=SLOW),
        pytest.param("deepseek_v3", {"dp": 2, "ep": 2}, marks=SLOW),
    ],
)
@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
def test_it_matches_one_device_also_where_an_expert_gets_no_token(architecture, sizes):
    many = {key: 16 for key in SIZES[architecture] if key.endswith("_experts")}
    make_model, batches = partial(experts, architecture, **many), [token_batch(4, 3), BATCHES[0]]
    assert leaves_an_expert_idle(make_model(), batches[0])

    def look(run):
        return expert_elements(run), {
            e.kind
            for e in run.collectives()
            if e.bytes > 64 and ".experts" in e.module and e.axis == "ep"
        }

    whole = sum(p.numel() for name, p in make_model().named_parameters() if ".experts." in name)
    for record in check(sizes, make_model, batches, look=look, micro_batches=sizes.get("pp", 1)):
        assert record.seen == (whole / 2 / sizes.get("pp", 1), {"all_to_all"})


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"ep": 2, "tp": 2}, {"sequence_parallel": True, "recompute": "selective"}),
        pytest.param({"dp": 2, "ep": 2}, {"sharding_stage": 3, "recompute": "full"}, marks=SLOW),
        pytest.param(
            {"pp": 2, "ep": 2}, {"micro_batches": 2, "schedule": "zero_bubble"}, marks=SLOW
        ),
        pytest.param({"dp": 2, "tp": 2}, {"sharding_stage": 1}, marks=SLOW),
        pytest.param({"ep": 2, "cp": 2}, {"micro_batches": 2}, marks=SLOW),
        ({"ep": 2}, {"mode": "dynamic"}),
        pytest.param({"pp": 2, "ep": 2}, {"mode": "dynamic", "micro_batches": 2}, marks=SLOW),
    ],
)
def test_it_combines_with_the_other_strategies(sizes, options):
    records = check(sizes, experts, BATCHES[1:], look=expert_elements, **options)
    if "sharding_stage" not in options:
        assert records[0].seen == 2 * 4 * 3 * 64 * 176 / len(records) * sizes.get("cp", 1)


@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=SLOW)])
def test_a_rank_with_no_rows_still_serves_its_experts(rows):
    check({"ep": 4}, partial(experts, num_hidden_layers=1), [token_batch(rows), token_batch(3)])


def test_rows_travel_twice_in_each_pass_however_much_lies_between(monkeypatch):
    monkeypatch.setattr(inductor, "is_worth_compiling", lambda graph: False)

    def look(run):
        return [(e.phase, e.bytes) for e in run.collectives() if e.kind == "all_to_all"]

    make_model, rows = partial(experts, num_hidden_layers=1), 2 * 12 * 2 * 64 * 4 // 2
    sent = check({"ep": 2}, make_model, BATCHES[:1], look=look, compile=True)[0].seen
    assert max(size for _, size in sent) == rows
    assert sent.count(("forward", rows)) == 2 and sent.count(("backward", rows)) <= 3


def operations(run):
    computes = (step.instruction for step in run._engine.compiled()[1].steps)
    return [n.call.name for c in computes if isinstance(c, code.Compute) for n in c.graph.nodes]


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"ep": 2}])
def test_a_layer_sorts_its_rows_once_for_both_passes(sizes):
    names = check(sizes, experts, BATCHES[:1], look=operations, recompute="full")[0].seen
    assert names.count("sort_by_expert") == 2 and "routed_mm" not in names
    assert "grouped_outer" not in names  # It writes straight into the bucket.


@pytest.mark.parametrize("count", [4, 7])
def test_one_part_of_the_experts_works_while_the_rows_of_another_travel(monkeypatch, count):
    monkeypatch.setattr(CpuBackend, "dispatch_parts", 2)

    def hidden(run):
        under_way, found = {}, []
        for _, each, _ in run._engine.compiled()[1].steps:
            nodes = each.graph.nodes if isinstance(each, code.Compute) else ()
            if isinstance(each, code.Dispatch):
                under_way[each.writes] = False
            elif getattr(each, "grouped", 0) or any(n.call.name == "grouped_mm" for n in nodes):
                under_way = dict.fromkeys(under_way, True)
            elif isinstance(each, code.Wait) and each.reads in under_way:
                found.append(under_way.pop(each.reads))
        return found

    make_model = partial(experts, num_hidden_layers=1, num_local_experts=count)
    seen = check({"ep": 2}, make_model, [token_batch(4, 2), BATCHES[1]], look=hidden)[0].seen
    assert seen == [False, True, True, False, False, True, True, True]


class Mixing(nn.Module):
    """It has as many rows as features, so only an operation's rule tells the two apart."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = (nn.Parameter(torch.randn(4, 6, 6) / 3) for _ in range(2))
        self.scale, self.between = nn.Parameter(torch.randn(6)), between

    def forward(self, x, y):
        ids = y.argmax(1) - 1  # -1 and 4 name no expert.
        return routed_mm(self.between(routed_mm(x, self.up, ids), self.scale), self.down, ids)


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"ep": 2}])
def test_work_that_mixes_the_rows_between_two_products_sees_them_unsorted(sizes):
    def between(h, scale):
        picked = h[torch.tensor([3, 3, 0, 5, 1, 2])]
        return (
            h * scale + h * scale[:, None] + h.T + h.cumsum(0) + h.softmax(0) + picked + h.flip(0)
        )

    check(sizes, partial(Mixing, between), vectors(2, 6), loss_fn=mse)


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=SLOW)])
@pytest.mark.filterwarnings("error:.*couples the rows")
def test_the_balance_loss_is_that_of_the_whole_batch(count):
    make_model = partial(experts, output_router_logits=True, router_aux_loss_coef=1.0)
    check({"dp": 2, "ep": 2}, make_model, BATCHES, micro_batches=count)


@SLOW
@pytest.mark.parametrize("axis", ["dp", "ep"])
def test_compiled_on_real_processes(workers, axis):
    def look(run):
        return len(run._engine.compiler._for_any_rows)

    batches = [BATCHES[0], token_batch(seed=2), token_batch(4, 9, seed=3)]
    records = check({axis: 2}, experts, batches, workers, look=look, compile=True)
    assert records[0].seen == (2 if axis == "ep" else 0)  # One for each pass, whatever the loads.


@SLOW
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verify_finds_the_same_run(precision):
    strategy = mw.Strategy(compile=False, precision=precision)
    assert (report := mw.verify(experts, adamw, BATCHES, {"ep": 2}, strategy=strategy)), report


def with_dropout():
    model = experts(num_hidden_layers=1)
    module = model.model.layers[0].mlp.experts
    module.act_fn = nn.Sequential(module.act_fn, nn.Dropout(0.3))
    return model


def test_dropout_inside_experts_is_the_same_on_any_mesh_and_after_a_resume(tmp_path):
    batches = [BATCHES[0]] * 3

    def resumed(mesh):
        def started():
            model = with_dropout()
            return mw.distribute(model, adamw(model), batches[0], mesh, strategy=EAGER)

        (first := started())(batches[0])
        first.save(tmp_path)
        (second := started()).load(tmp_path)
        losses = [[run(batch).item() for batch in batches[1:]] for run in (first, second)]
        assert losses[0] == losses[1]
        return on_mesh(mesh, with_dropout, batches)

    assert_same_run(simulate({"ep": 2}, resumed), on_mesh(mw.init_mesh(), with_dropout, batches))


def test_a_model_of_ones_own_may_sort_its_rows_for_grouped_mm():
    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.gate, self.weights = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8))

        def forward(self, x, y):
            score, ids = self.gate(x).softmax(-1).max(-1)
            order = ids.argsort(stable=True)
            ends = F.one_hot(ids, 4).sum(0).cumsum(0).int()
            return F.grouped_mm(x[order], self.weights, offs=ends)[order.argsort()] * score[:, None]

    check({"ep": 2}, Grouped, vectors(2, 8, 8), loss_fn=mse)


@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
def test_a_batch_too_large_for_one_chunk_of_transformers_keeps_its_rows_apart():
    with torch.device("meta"):
        model = experts(hidden_size=4096, num_hidden_layers=1, use_cache=False)
    strategy = mw.Strategy(micro_batches=2)
    (program,) = preview(
        model, token_batch(512, 64), Mesh.of({"ep": 2}), strategy=strategy
    ).programs
    assert "all_gather" not in {exchange.kind for exchange in Traffic.of(program)}


@SLOW
def test_a_meta_model_trains_resumes_on_another_mesh_and_exports(tmp_path):
    def script(mesh, first):
        with torch.device("meta"):
            model = experts()
        run = mw.distribute(model, adamw(model), BATCHES[0], mesh, strategy=EAGER)
        if first:
            run(BATCHES[0])
            run.save(tmp_path / "saved")
        else:
            run.load(tmp_path / "saved")
        run(BATCHES[0])
        run.export(tmp_path / str(first))
        return run.predict()(BATCHES[0]).logits

    logits = simulate({"dp": 2, "ep": 2}, partial(script, first=True))[0]
    torch.testing.assert_close(simulate({"tp": 2}, partial(script, first=False))[0], logits)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "True")
    torch.testing.assert_close(exported(**BATCHES[0]).logits, logits)


def test_too_many_ranks_for_the_experts_are_refused():
    with pytest.raises(ShardingError, match=r'4 experts of .* 3 ranks of "ep"'):
        check({"ep": 3}, experts, BATCHES[:1])


@pytest.mark.parametrize(("sizes", "width"), [({"ep": 2}, 4), ({"ep": 2, "tp": 4}, 3)])
def test_windows_and_empty_shares_between_the_products_take_any_load(sizes, width):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.up, self.down = (
                nn.Parameter(torch.randn(4, *s)) for s in ((6, width), (width, 6))
            )

        def forward(self, x, y):
            ids = y[:, :4].argmax(1)
            h = routed_mm(x, self.up, ids)
            h = h if width % 2 else h.unfold(1, 2, 2).flatten(1)
            return routed_mm(h.tanh(), self.down, ids)

    check(sizes, Routed, vectors(3, 7), loss_fn=mse)


def test_an_option_of_transformers_experts_that_is_not_carried_out_is_refused(monkeypatch):
    model = tiny_model("mixtral")
    monkeypatch.setattr(moe, "use_experts_implementation", lambda has_scales=False: None)
    model.model.layers[0].mlp.experts.has_scales = True
    with pytest.raises(mw.InputError, match="has the option has_scales"):
        preview(model, token_batch(), Mesh.of({"dp": 2}))
