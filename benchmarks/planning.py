"""The processor time that the planner takes, on dp2 x tp2 and with an empty cache.

    python benchmarks/planning.py [MODEL ...]

"start" is all of `preview`: capture, planning and the Programs. "plan" is the planner alone, and
"work" is the rank's share of one device's matrix work. The digest of the plan is the same on every
run.
"""

import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
MESH = {"dp": 2, "tp": 2}


def unet(kind):
    from support.unets import DENOISING, noisy_batch, tiny_unet

    model = tiny_unet(kind)
    return model, noisy_batch(model), DENOISING


def stable_diffusion():
    from diffusers import UNet2DConditionModel
    from support.unets import DENOISING, noisy_batch

    with torch.device("meta"):
        model = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return model, noisy_batch(model, tokens=77), DENOISING


def llama():
    from support.zoo import token_batch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(use_cache=False))
    return model, token_batch(4, 4096), {}


MODELS = {
    "unet": lambda: unet("plain"),
    "conditional-unet": lambda: unet("conditional"),
    "stable-diffusion-1.5": stable_diffusion,
    "llama-2-7b": llama,
}


def measured(name):
    from support.work import busiest_share

    from meshwright.api import planning
    from meshwright.api.preview import preview
    from meshwright.layout.mesh import Mesh

    real, seconds = planning.make_plan, []

    def make_plan(*arguments):
        start = time.process_time()
        plan = real(*arguments)
        seconds.append(time.process_time() - start)
        return plan

    torch.set_num_threads(1)
    model, batch, functions = MODELS[name]()
    start = time.process_time()
    with mock.patch.object(planning, "make_plan", make_plan):
        plan = preview(model, batch, Mesh.of(MESH), **functions).plan
    total = time.process_time() - start
    digest = hashlib.sha256(plan.to_json().encode()).hexdigest()[:8]
    cells = (name, f"{total:.1f} s", f"{sum(seconds):.1f} s", f"{busiest_share(plan):.3f}", digest)
    return f"| {' | '.join(cells)} |"


def main(*names):
    print("| Model | Start | Plan | Work | Digest |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MESHWRIGHT_CACHE"] = folder
        for name in names or MODELS:
            print(measured(name), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
