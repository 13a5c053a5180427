"""The layout that a config would train with, found in this process and with no weights."""

from dataclasses import dataclass

import torch

from meshwright.api.preview import Preview, preview
from meshwright.errors import UnsupportedError
from meshwright.layout.mesh import Mesh
from meshwright.models.causal_lm import as_batch, count_parameters, meta_model
from meshwright.train.config import RunConfig
from meshwright.train.inputs import quiet_libraries, read_source


@dataclass(frozen=True)
class RunPreview:
    parameters: int
    layout: Preview


def preview_run(config: RunConfig, mesh: Mesh) -> RunPreview:
    if config.mode != "static":
        raise UnsupportedError(
            f'this version cannot show the plan of mode "{config.mode}". Give --mode static.'
        )
    quiet_libraries()
    model = meta_model(read_source(config))
    batch = as_batch(torch.zeros(config.batch_size, config.seq_len, dtype=torch.int64))
    return RunPreview(
        count_parameters(model), preview(model, batch, mesh, strategy=config.strategy)
    )
