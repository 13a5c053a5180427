"""PaddlePaddle's acceptance runs, as verifications: four models, two precisions, 50 steps.

    python benchmarks/evidence.py OUT_DIR [options of `meshwright verify`]

Each case runs on one device, by hand, in dynamic mode and in static mode, on 8 processes. It prints
the table of docs/verify.md, and draws that page's plot as OUT_DIR/evidence.png.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

RUNS = {"manual": "#009e73", "dynamic": "#d55e00", "static": "#0072b2"}
LANGUAGE = {
    "mesh": "dp=2,tp=2,pp=2",
    "micro_batches": 2,
    "sharding_stage": 1,
    "tokenizer": "bytes",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 176,
    "vocab_size": 256,
    "num_attention_heads": 4,
    "seq_len": 32,
}
DIFFUSION = {
    "mesh": "dp=4,tp=2",
    "sharding_stage": 1,
    "sharding_degree": 2,
    "num_classes": 10,
    "num_layers": 2,
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "sample_size": 8,
}
MODELS = {
    "Llama 2": {"model": "llama2-7b", **LANGUAGE},
    "Qwen": {"model": "qwen-14b", **LANGUAGE},
    "DiT": {"model": "dit-xl/2", **DIFFUSION},
    "LargeDiT": {"model": "largedit-7b", **DIFFUSION, "n_kv_heads": 2, "multiple_of": 16},
}
SHARED = {"steps": 50, "batch_size": 8, "lr": 1e-3, "clip_grad_norm": 1, "compile": False}


def verified(keys, folder, options):
    settings = [f"--set={key}={value}" for key, value in keys.items()]
    command = [sys.executable, "-m", "meshwright", "verify", *settings, *options, "--json"]
    command += ["--runs", ",".join(RUNS), "--no-simulate", "--out", str(folder)]
    answer = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(answer) if answer else sys.exit(f"{folder.name} could not be verified")


def apart(report, name):
    losses = (report["runs"][run]["losses"] for run in (name, "one device"))
    return [ours - theirs for ours, theirs in zip(*losses)]


def row(report):
    """The largest loss differences, and the gradient that came closest to its tolerance."""
    checks = [c for run in RUNS for c in report["runs"][run]["tensors"] if c["kind"] == "gradient"]
    closest = max(check["error"] / check["tolerance"] for check in checks)
    gaps = [max(map(abs, apart(report, run))) for run in (*RUNS, "one device, fp64")]
    return [*(f"{gap:.1e}" for gap in gaps), f"{closest:.2f}", "same" if report["same"] else "NO"]


def draw(reports, path):
    figure = Figure(figsize=(11, 2.1 * len(MODELS)), layout="constrained")
    for (curves, *differences), model in zip(figure.subplots(len(MODELS), 3), MODELS):
        steps, runs = range(1, reports[model, "fp32"]["steps"] + 1), reports[model, "bf16"]["runs"]
        curves.plot(steps, runs["one device"]["losses"], "0.75", lw=5, label="one device")
        for (run, colour), dashes in zip(RUNS.items(), (":", "--", "-")):
            curves.plot(steps, runs[run]["losses"], dashes, color=colour, lw=1, label=run)
        curves.set_title(f"{model}: loss in bf16", fontsize=10)
        for axes, precision in zip(differences, ("fp32", "bf16")):
            report = reports[model, precision]
            axes.plot(steps, apart(report, "one device, fp64"), "0.75", lw=3, label="fp64")
            for run, colour in RUNS.items():
                axes.plot(steps, apart(report, run), color=colour, lw=1)
            axes.set_title(f"less one device, {precision}", fontsize=10)
            axes.ticklabel_format(axis="y", scilimits=(0, 0))
    handles, labels = figure.axes[0].get_legend_handles_labels()
    labels[0] = "one device (in the differences: one device in fp64)"
    figure.legend(handles, labels, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)


def main(out, *options):
    reports = {}
    for model, keys in MODELS.items():
        for precision in "fp32", "bf16":
            folder = Path(out, f"{model.replace(' ', '').lower()}-{precision}")
            keys = {**SHARED, **keys, "precision": precision}
            reports[model, precision] = verified(keys, folder, options)
    header = ["Model", "Precision", *RUNS, "fp64", "Closest gradient", "Verdict"]
    rows = [[*case, *row(report)] for case, report in reports.items()]
    for cells in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(cells)} |")
    draw(reports, Path(out, "evidence.png"))
    return not all(report["same"] for report in reports.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:] or ["runs/evidence"]))
