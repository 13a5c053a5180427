"""What is settled before a step's kernels run: its compiled code, and a router's choice."""

from collections import Counter
from functools import partial

import pytest
from support.compare import check, on_mesh
from support.zoo import shrunk_model, tiny_model, token_batch

from meshwright.job.simulator import simulate
from meshwright.program.program import Compute
from meshwright.runtime import inductor
from meshwright.runtime.executor import Executor


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_pipeline_compiles_all_its_graphs_before_the_first_step(monkeypatch, precision):
    run = Executor.run

    def running(executor, inputs):
        before, results = executor._compiler.compilations, run(executor, inputs)
        assert executor._compiler.compilations == before > 0
        return results

    monkeypatch.setattr(inductor, "inductor_compile", lambda module, inputs, options: module)
    monkeypatch.setattr(Executor, "run", running)
    batches = [token_batch(4, 12, padded=True)]
    script = partial(on_mesh, make_model=tiny_model, batches=batches, compile=True)
    simulate({"pp": 2, "tp": 2}, partial(script, micro_batches=2, precision=precision))


@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v3"])
def test_recomputation_does_not_choose_the_experts_again(architecture):
    def choices(run):
        steps = (step.instruction for step in run._engine.compiled()[1].steps)
        graphs = (each.graph for each in steps if isinstance(each, Compute))
        return Counter(node.call.name for graph in graphs for node in graph.nodes)

    make_model, batches = partial(shrunk_model, architecture), [token_batch()]
    once, again = (
        check({"dp": 1}, make_model, batches, recompute=how, look=choices)[0].seen
        for how in ("none", "full")
    )
    assert once["topk"] == again["topk"] > 0 and again["mm"] > once["mm"]
