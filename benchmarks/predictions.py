"""What `meshwright plan` predicts for 2 processes on this machine, beside what they measure.

    python benchmarks/predictions.py [MODEL ...]

All runs of a model take turns in one job, and `local` is measured anew in each turn. Steps and
predictions are medians over the turns, so a slow minute of a shared machine slows them all alike.
"""

import dataclasses
import gc
import json
import os
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

from meshwright.api.search import measured
from meshwright.bench import measuring
from meshwright.bench.contenders import build_contender
from meshwright.bench.request import LLAMA
from meshwright.ir.text import format_table
from meshwright.job.process_mesh import init_mesh
from meshwright.strategy import SEARCHED
from meshwright.train.config_loader import load_run_config
from meshwright.train.launch.processes import launch
from meshwright.train.resolving import resolved
from meshwright.train.tasks.registry import open_task
from meshwright.train.tools.planning import plan_run, task_and_predictor

DIT = {"model": "dit-s/2", "num_layers": 4, "batch_size": 4, "use_ema": False}
BF16 = {"precision": "bf16"}
AUTO = {"mesh": "auto"}
MODELS = {
    "llama": (
        LLAMA | BF16,
        [
            AUTO,
            {"mesh": "dp=2"},
            {"mesh": "dp=2", "sharding_stage": 2},
            {"mesh": "dp=2", "sharding_stage": 3},
            {"mesh": "tp=2"},
            {"mesh": "pp=2", "micro_batches": 4},
            {"mesh": "pp=2", "micro_batches": 4, "schedule": "zero_bubble"},
            {"mesh": "tp=2", "recompute": "full", "compile": False},
        ],
    ),
    "dit": (
        DIT,
        [
            AUTO,
            {"mesh": "dp=2"},
            {"mesh": "dp=2", "sharding_stage": 3, "recompute": "selective", "compile": False},
            {"mesh": "dp=2", "sharding_stage": 2, "micro_batches": 2, "compile": False},
            {"mesh": "tp=2"},
            {"mesh": "pp=2", "micro_batches": 4, "schedule": "gpipe", "compile": False},
        ],
    ),
    "chats": (
        {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "pretrained": False}
        | {"num_hidden_layers": 2, "batch_size": 8, "data": "chats.jsonl"},
        [AUTO, {"mesh": "dp=2"}, {"mesh": "tp=2"}],
    ),
    "options": (
        LLAMA | {"mesh": "dp=2", "sharding_stage": 1},
        [{"offload_optimizer": True, "offload_activations": True}, {"precision": "fp8"}],
    ),
}
TURNS = 9


@dataclasses.dataclass
class Measure:
    configs: list

    def __call__(self, place, send):
        contenders, resident = [], []
        for config in self.configs:
            mesh = init_mesh(**config.parallel.mesh)
            before = measuring.resident_bytes(mesh.device)
            contender = build_contender("static", task := open_task(config), config, mesh, None)
            batch = task.workload().batch if config.data.path else contender.batch
            contenders.append(dataclasses.replace(contender, batch=batch))
            for _ in range(2):
                contenders[-1].step()
            contenders[-1].run._updater.store.begin_step()  # the last step's gradients go
            resident.append(measuring.resident_bytes(mesh.device) - before)
        gc.freeze()
        largest, seconds, peaks = mesh.transport.largest, [[] for _ in contenders], []
        hardware = []
        for _ in range(TURNS):
            if not place.rank:
                with tempfile.TemporaryDirectory() as empty:
                    os.environ["MESHWRIGHT_CACHE"] = empty
                    hardware.append(measured(2))
            for contender, own in zip(contenders, seconds):
                largest(0)
                began = time.perf_counter_ns()
                contender.step()
                own.append(largest(time.perf_counter_ns() - began)[0] / 1e9)
        for contender, kept in zip(contenders, resident):
            contender.run._updater.store.begin_step()
            peaks += largest(kept + measuring.added_bytes(contender.step, mesh.device))
        if not place.rank:
            send([hardware, *zip(map(statistics.median, seconds), peaks)])


def write_chats(file):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/python_chats.py"))
    file.write_text("\n".join(map(json.dumps, example["conversations"](32))))
    return file


def main(names, folder):
    rows, errors, choices = [], [], []
    for name in names or MODELS:
        model, layouts = MODELS[name]
        if "data" in model:
            model = model | {"data": write_chats(folder / model["data"])}
        found = [plan_run(resolved(load_run_config(None, model | own), 2)) for own in layouts]
        messages = []  # the last one, after any warnings, has the results
        launch(Measure([each.config for each in found]), 2, messages.append)
        hardware, *results = messages[-1]
        for own, each, (seconds, peak) in zip(layouts, found, results):
            *_, predictor = task_and_predictor(each.config)
            turns = [predictor.predict(each.layout, turn) for turn in hardware]
            best = sorted(turns, key=lambda turn: turn.step_seconds)[TURNS // 2]
            errors.append((best.step_seconds / seconds - 1, best.peak_memory_bytes / peak - 1))
            others = (f" {key}={own[key]}" for key in own.keys() - {"mesh", *SEARCHED})
            flags = best.flags() + "".join(sorted(others)) + " (chosen)" * (own is AUTO)
            cells = f"{seconds * 1e3:.0f}", f"{errors[-1][0]:+.0%}", f"{peak / 2**20:.0f}"
            rows.append([name, flags, *cells, f"{errors[-1][1]:+.1%}"])
        if layouts[0] is AUTO:
            slower = results[0][0] / min(seconds for seconds, _ in results) - 1
            choices.append(f"{name}: the chosen layout is {slower:.1%} slower than the fastest")
    print(format_table(["model", "layout", "ms", "error", "MiB", "error"], rows))
    print(f"median error of the step: {statistics.median(abs(e) for e, _ in errors):.1%}")
    print(f"largest error of the memory: {max(abs(e) for _, e in errors):.1%}", *choices, sep="\n")


if __name__ == "__main__":
    from predictions import main

    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
