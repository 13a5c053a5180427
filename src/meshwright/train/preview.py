"""The layout that a config would train with, found in this process and with no weights."""

from dataclasses import dataclass

from meshwright.api.dynamic_planning import check_dynamic_strategy
from meshwright.api.preview import Preview, preview
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan
from meshwright.train.config import RunConfig
from meshwright.train.workload import count_parameters, open_workload


@dataclass(frozen=True)
class RunPreview:
    """The collectives in `layout` are those of static mode, whatever the config's."""

    parameters: int
    sample_tokens: int
    layout: Preview


def preview_run(config: RunConfig, plan: Plan | None = None) -> RunPreview:
    """`config` is resolved."""
    if config.mode == "dynamic":
        check_dynamic_strategy(config.strategy)
    workload = open_workload(config)
    model = workload.meta_model()
    layout = preview(
        model,
        workload.blank_batch(config.batch_size),
        Mesh.of(config.mesh),
        forward_fn=workload.forward_fn,
        loss_fn=workload.loss_fn,
        strategy=config.strategy,
        plan=plan,
    )
    return RunPreview(count_parameters(model), workload.sample_tokens, layout)
