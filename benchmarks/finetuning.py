"""Supervised fine-tuning of SmolLM2-135M on two processes, beside TRL's `SFTTrainer`.

    python benchmarks/finetuning.py [CONTENDER ...]

Each contender is a job of its own, with one thread on each process, in fp32 with AdamW. After a
warm-up, all take the same steps on the same conversations, and count the assistant's tokens. The
first loss of each is printed, to show that they compute the same thing.
"""

import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import torch
import torch.distributed as dist

from meshwright.data.samples import shuffled

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ROWS, STEPS, RANKS = 16, 2, 2
OURS = {"sharding_stage": 1, "micro_batches": 2, "clip_grad_norm": 1}
_LEAN = {"gradient_checkpointing": False}
_ONE_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS // RANKS}
TRL = {
    "default": {},
    "padding-free": _LEAN | {"padding_free": True, "max_length": None},
    "unpadded": _LEAN | _ONE_AT_A_TIME,
    "unpadded-compiled": _LEAN | _ONE_AT_A_TIME | {"torch_compile": True},
}
"""The default has batches of 8, as ours has on each rank. Its bf16 is off: CPUs are slow at it."""


def conversations():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/python_chats.py"))
    return list(example["conversations"](ROWS * STEPS))


def template():
    """TRL needs generation marks, and has this template with them. Both sides get it."""
    return files("trl").joinpath("chat_templates/smollm2_training.jinja").read_text("utf-8")


def meshwright_steps(folder):
    """The trainer's own batches and run. The warm-up meets each shape, as a long run soon has."""
    from meshwright import init_mesh
    from meshwright.train.config_loader import load_run_config
    from meshwright.train.tasks.registry import open_task
    from meshwright.train.trainer.build import build_run

    (file := Path(folder, "chats.jsonl")).write_text("\n".join(map(json.dumps, conversations())))
    keys = {"model": MODEL, "data": file, "batch_size": ROWS, "chat_template": template()}
    config = load_run_config(None, keys | OURS | {"mesh": {"dp": RANKS}})
    data = (task := open_task(config)).read_data()
    run, _ = build_run(task, config, data.example, init_mesh(dp=RANKS), RANKS)
    steps = range(1, STEPS + 1)
    losses = [float(run(data.batch(step))) for step in steps]
    start = time.perf_counter()
    for step in steps:
        run(data.batch(step))
    seconds, counted = (
        time.perf_counter() - start,
        sum(data.size(s).facts["counted_tokens"] for s in steps),
    )
    return {"seconds": seconds, "loss": losses[0], "counted": counted, "data": data.summary}


def trl_steps(folder, options):
    import datasets
    import transformers
    import trl

    rows = conversations()
    rows = [rows[index] for index in shuffled(len(rows), 0, 0)]
    shortest = min(rows, key=lambda row: len(str(row)))
    # The compiler must meet several lengths. The first step has a rate of 0, and changes nothing.
    warm_up, ends = rows[:ROWS] if options.get("torch_compile") else [shortest] * ROWS, []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **more):
            ends.append(time.perf_counter())

    fixed = {"use_cpu": True, "bf16": False, "assistant_only_loss": True, "num_train_epochs": 1}
    fixed |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "logging_steps": 1}
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        trl.SFTConfig(
            folder,
            warmup_steps=1,
            report_to=[],
            ddp_find_unused_parameters=False,
            **fixed,
            **options,
        ),
        train_dataset=datasets.Dataset.from_list(warm_up + rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            MODEL, chat_template=template()
        ),
        callbacks=[Clock()],
    )
    trainer.train()
    return {"seconds": ends[-1] - ends[0], "loss": trainer.state.log_history[1]["loss"]}


def on_rank(name, result):
    with tempfile.TemporaryDirectory() as folder:
        found = trl_steps(folder, TRL[name]) if name in TRL else meshwright_steps(folder)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if not dist.get_rank():
        Path(result).write_text(json.dumps(found | {"peak": int(peak)}))


def measured(name):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS), __file__, name]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.NamedTemporaryFile() as result:
        subprocess.run([*command, result.name], env=environment, stdout=sys.stderr, check=True)
        return json.load(result)


def main(*names):
    ours = measured("meshwright")
    print(*ours["data"].splitlines()[:2], sep="\n")
    for name in ("meshwright", *(names or TRL)):
        found = measured(name) if name in TRL else ours
        print(
            f"{name}: {ours['counted'] / found['seconds']:.1f} counted tokens/s, ours over it "
            f"{found['seconds'] / ours['seconds']:.2f}, {found['peak']} MiB at the peak, "
            f"first loss {found['loss']:.5f}",
            flush=True,
        )


if __name__ == "__main__":
    (on_rank if "LOCAL_RANK" in os.environ else main)(*sys.argv[1:])
