"""What `meshwright plan` predicts for runs that other projects have published.

    python benchmarks/published.py [NAME ...]

docs/measurements.md has the sources, and says what the comparison can show.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

from transformers import GPT2Config, LlamaConfig

from meshwright.ir.text import format_table
from meshwright.train.config_loader import load_run_config
from meshwright.train.resolving import resolved
from meshwright.train.tools.planning import plan_run

# This part is held to 500 W, where the SXM part has 700. Its arithmetic is scaled by that.
CAPPED_H100 = f"""version = 1
base = "h100-80gb"
memory_gib = 95
memory_gb_per_second = 2400
tflops = {989 * 500 / 700}
"""


def gpt(layers, width, heads, vocabulary):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary}
    plain = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "activation_function": "gelu"}
    return GPT2Config(**sizes, **plain, n_positions=2048, use_cache=False)


MODELS = {
    "llama3-8b": LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    ),
    "gpt-22b": gpt(48, 6144, 64, 51200),
    "gpt-175b": gpt(96, 12288, 96, 51200),
    "mpt-7b": gpt(32, 4096, 32, 50368),
}


@dataclasses.dataclass
class Run:
    keys: str
    tokens_per_second_per_device: float
    memory_bytes: float | None = None


TITAN = "model=llama3-8b hardware=capped seq_len=8192 sharding_stage=3 recompute=selective"
MEGATRON = "hardware=a100-80gb seq_len=2048 precision=fp16 compile=false"
RUNS = {
    "torchtitan, eager": Run(f"{TITAN} mesh=dp=8 batch_size=16 compile=false", 5762, 82.4 * 2**30),
    "torchtitan, compiled": Run(f"{TITAN} mesh=dp=8 batch_size=16", 6667, 77.0 * 2**30),
    "torchtitan, tp": Run(f"{TITAN} mesh=dp=8,tp=8 batch_size=96 sequence_parallel=true", 4378),
    "PaddleNLP": Run(
        "model=llama2-7b hardware=a100-80gb seq_len=4096 mesh=dp=4,tp=2 batch_size=64 "
        "micro_batches=8 sharding_stage=2 sequence_parallel=false compile=false",
        3755.21,
        52092 * 2**20,
    ),
    "Megatron, 22B": Run(
        f"model=gpt-22b {MEGATRON} mesh=tp=8 batch_size=4 recompute=full sequence_parallel=false",
        4 * 2048 / 1.42 / 8,
    ),
    "Megatron, 175B": Run(
        f"model=gpt-175b {MEGATRON} mesh=pp=8,tp=8 batch_size=64 micro_batches=64 "
        "schedule=interleaved virtual_stages=3 sequence_parallel=true",
        64 * 2048 / 13.75 / 64,
    ),
    "llm-foundry": Run(
        "model=mpt-7b hardware=h100-80gb seq_len=2048 mesh=dp=8 batch_size=48 sharding_stage=3 "
        "compile=false",
        10643,
    ),
}


def compared(name, folder):
    run = RUNS[name]
    keys = {
        "precision": "bf16",
        "clip_grad_norm": 1,
        **dict(k.split("=", 1) for k in run.keys.split()),
    }
    keys |= {
        key: str(folder / keys[key])
        for key in ("model", "hardware")
        if (folder / keys[key]).exists()
    }
    found = plan_run(resolved(load_run_config(None, keys), None))
    best = found.search.predictions[0]
    seconds = found.length.step_tokens / best.devices / run.tokens_per_second_per_device
    row = [name, f"{seconds:.2f}", f"{best.step_seconds / seconds - 1:+.1%}", "", ""]
    if run.memory_bytes:
        error = best.peak_memory_bytes / run.memory_bytes - 1
        row[3:] = f"{run.memory_bytes / 2**30:.1f}", f"{error:+.1%}"
    return row


with tempfile.TemporaryDirectory() as temporary:
    for model, config in MODELS.items():
        config.save_pretrained(Path(temporary, model))
    Path(temporary, "capped").write_text(CAPPED_H100)
    rows = [compared(name, Path(temporary)) for name in sys.argv[1:] or RUNS]
print(format_table(["run", "step, s", "error", "GiB", "error"], rows))
