"""What `meshwright bench` is asked for. This module does not load torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshwright.bench.results import CONTENDERS, MARKS, SILENT
from meshwright.errors import InputError
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import load_run_config, only_steps, typed_keys

LLAMA = {
    "model": "llama2-7b",
    "hidden_size": 512,
    "intermediate_size": 1408,
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "batch_size": 8,
    "seq_len": 128,
}
"""The model where none is named."""

LANES: Mapping[str, tuple[str, dict[str, Any]]] = {
    "dp": ("dp", {}),
    "zero2": ("dp", {"sharding_stage": 2}),
    "zero3": ("dp", {"sharding_stage": 3}),
    "tp": ("tp", {}),
    "pp": ("pp", {"micro_batches": 4}),
}
"""The mesh axis that takes all ranks, and what the lane needs of the strategy."""

WORKLOADS = ("logits", "labels", "documents", "window", "experts")
WORKLOAD_SIZES = ("seq_len", "hidden_size")
"""The keys that resize a workload."""

_STEPS = 15


@dataclass(frozen=True)
class BenchRequest:
    """With no `lanes`, there is one: the config's own layout.

    Attributes:
        steps: Timed steps of each contender.
        contenders: For each, whether it was asked for by name.
        same_kernel: Stock PyTorch gets our matrix kernel, where that is not its own.
        given: The keys that the user has given, in a file or as flags.
        workloads: They run in place of the lanes.
    """

    config: RunConfig
    steps: int
    lanes: tuple[str, ...]
    contenders: Mapping[str, bool]
    same_kernel: bool | None = None
    given: frozenset[str] = frozenset()
    workloads: tuple[str, ...] = ()

    def with_workloads(self, workloads: tuple[str, ...]) -> "BenchRequest":
        """They run on one device, unless a mesh is given."""
        taken = {*WORKLOAD_SIZES, *vars(self.config.strategy), "mesh", "steps", "device", "mode"}
        for key in sorted(self.given - taken):
            raise InputError(f"a workload has its own model and batch. Leave out {key}.")
        for name in filter(self.contenders.get, (SILENT, MARKS)):
            raise InputError(f'a workload has no contender "{name}". Leave it out.')
        unasked = {SILENT} if "mode" in self.given else {SILENT, "dynamic"}
        names = {
            name: asked for name, asked in self.contenders.items() if asked or name not in unasked
        }
        config = self.config if "mesh" in self.given else self.config.replace(mesh={"dp": 1})
        return replace(self, config=config, contenders=names, workloads=workloads)

    def configs(self) -> dict[str, RunConfig]:
        """The config of each lane. One rank has nothing to divide, and so has a single lane."""
        config, ranks, found = self.config, self.config.parallel.world_size, {}
        for lane in self.lanes if ranks > 1 else ():
            axis, needs = LANES[lane]
            own = {key: value for key, value in needs.items() if key not in config.typed}
            found[lane] = config.replace(mesh={axis: ranks}, **own)
        return found or {"as given": config}


def load_request(
    file: Path | None, flags: Mapping[str, Any], assignments: Sequence[str]
) -> BenchRequest:
    given = frozenset(typed_keys(flags, assignments)) | ({"the config file"} if file else set())
    named = given & {"model", "model_name_or_path", "config_file"}
    config = load_run_config(file, flags if file or named else {**LLAMA, **flags}, assignments)
    config, typed = only_steps(config, "bench"), config.typed
    config = config.without({"data": "bench trains on one random batch"})
    if "out" in typed:
        config = config.replace(no_effect=config.no_effect | {"out": "bench writes no files"})
    has_layout = file is not None or bool(config.parallel.mesh) or "sharding_stage" in typed
    contenders = {name: False for name in CONTENDERS if name not in ("bitwise", MARKS)}
    if "mode" in typed:
        del contenders["dynamic" if config.parallel.mode == "static" else "static"]
    if not config.strategy.compile:
        del contenders["compiled"]
    steps = config.training.steps if typed & {"steps", "max_steps"} else _STEPS
    return BenchRequest(config, steps, () if has_layout else tuple(LANES), contenders, given=given)
