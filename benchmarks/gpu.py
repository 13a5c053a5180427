"""Everything that needs a real GPU, in one run that goes on past failures and writes one report.

    python benchmarks/gpu.py REPORT.md [--model FOLDER] [--parts checks,qwen2.5-1.5b,...]

It installs nothing and needs no network. The checks run side by side, and then each race has the
GPU to itself. `--model` is a pretrained model for `train`, in place of a small fresh Llama. On the
emulated device this is a rehearsal: nothing is compiled, and the races are toys.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
CHECKS_END, RACE_END, RECIPE_END = 320, 460, 560
"""Seconds from the start of a part. A rehearsal has five times as long."""
LEAD_OVER_STOCK, LOSS_TOLERANCE = 1.15, 2e-2
SMALL_LLAMA = (
    "--model llama2-7b --set hidden_size=256 --set intermediate_size=704 --set vocab_size=512 "
    "--set num_hidden_layers=2 --set num_attention_heads=4"
)
TRAINING = "--precision bf16 --steps 20 --batch-size 8 --seq-len 256 --lr 1e-4"
SHARING = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
"""For processes that run side by side."""
DESCRIBE = """
import json, platform, sys, torch, transformers, pydantic, tomli_w, lazy_loader, pytest, xdist
gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
text = f"{gpus}; {versions}, Python {platform.python_version()}"
print(json.dumps({"emulated": "emulated.runtime" in sys.modules, "text": text}))
"""


class Recipe(NamedTuple):
    """A run config in `recipes/`, and the tokens a second that `source` gives for one H100."""

    config: str
    source: str
    published: int
    precision: str = "bf16"


RECIPES = {
    "qwen2.5-1.5b": Recipe("qwen2.5-1.5b.toml", "LLMQ", 59_200),
    "qwen2.5-1.5b-fp8": Recipe("qwen2.5-1.5b.toml", "LLMQ", 73_000, "fp8"),
    "qwen2.5-7b-lora": Recipe("qwen2.5-7b-lora.toml", "NeMo Automodel", 14_110),
}
PARTS = ("checks", *RECIPES)
SHRUNK = (
    "--set hidden_size=64 --set intermediate_size=128 --set num_hidden_layers=2 --set "
    "num_attention_heads=4 --set num_key_value_heads=2 --set vocab_size=1024 --seq-len 32 "
    "--batch-size 4 --micro-batches 2"
)


class FailedError(Exception):
    pass


class Check:
    """Runs commands until a deadline, and keeps all that they print."""

    def __init__(self, deadline: float, compiles: bool) -> None:
        self.deadline, self.log = deadline, ""
        self.flags = ["--device", "cuda", "--compile" if compiles else "--no-compile"]

    def python(self, *arguments: object, **variables: str) -> str:
        paths = os.pathsep.join(filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH"))))
        variables |= {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, *map(str, arguments)]
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            for number, patience in (signal.SIGINT, 0), (signal.SIGKILL, 10):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(self.deadline - time.monotonic(), patience))
                    break
                os.killpg(process.pid, number)  # after an interrupt, pytest tells what has failed
            output.seek(0)
            text = output.read()
        self.log += f"$ python {' '.join(command[1:])}\n{text}\n"
        if process.wait():
            is_late = time.monotonic() > self.deadline
            raise FailedError("out of time" if is_late else f"exit status {process.returncode}")
        return text

    def meshwright(self, command: str, *arguments: object, **variables: str) -> str:
        return self.python("-m", "meshwright", command, *arguments, *self.flags, **variables)


def describe(check: Check) -> str:
    return check.python("-c", DESCRIBE).splitlines()[-1]


def tests(check: Check) -> str:
    workers = max(2, min(12, (os.cpu_count() or 1) - 4))
    files = [p for p in (ROOT / "tests").rglob("test_*.py") if "mark.cuda" in p.read_text()]
    options = f"-q --tb=short --durations=8 -p no:cacheprovider --dist loadgroup -n {workers}"
    marks = ("-m", "cuda and not slow and not sweep")
    files.sort(key=lambda path: path.stem not in ("test_nccl", "test_commands"))  # the longest
    names = (path.relative_to(ROOT) for path in files)
    return check.python("-m", "pytest", *options.split(), *marks, *names, **SHARING).splitlines()[
        -1
    ]


def verify(precision: str, check: Check) -> str:
    options = f"{SMALL_LLAMA} --batch-size 4 --seq-len 128 --steps 3 --precision {precision}"
    return check.meshwright("verify", *options.split(), **SHARING).splitlines()[-1]


def train(model: str | None, check: Check) -> str:
    """The second run goes on from the middle of the first, and must have its losses."""
    options = ["--model", model] if model else SMALL_LLAMA.split()
    options += TRAINING.split()
    with tempfile.TemporaryDirectory() as name:
        first, second, saves = Path(name, "first"), Path(name, "second"), ("--save-every", 10)
        check.meshwright("train", *options, *saves, "--out", first, **SHARING)
        resume = ("--set", f"resume_from={first / 'checkpoint-10'}")
        check.meshwright("train", *options, *resume, "--out", second, **SHARING)
        whole, resumed = (
            [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
            for out in (first, second)
        )
    gap = max(abs(a - b) / a for a, b in zip(whole[10:], resumed, strict=True))
    found = f"loss {whole[0]:.4f} to {whole[-1]:.4f}; the resumed run's differ by {gap:.1e}"
    if not (gap < 1e-3 and resumed[0] == whole[10]):
        raise FailedError(found)
    return found


def race(is_rehearsal: bool, check: Check) -> str:
    options = "benchmarks/llama-1b.toml --contenders static,compiled"
    if is_rehearsal:
        options = f"{SMALL_LLAMA} --precision bf16 --mesh dp=1 --steps 2 --contenders static,eager"
    lines = check.meshwright("bench", *options.split()).splitlines()
    return "\n".join(lines[next(n for n, line in enumerate(lines) if " parameters, " in line) :])


def race_recipe(recipe: Recipe, is_rehearsal: bool, check: Check) -> str:
    """Each contender has a process of its own, since two would not fit on the GPU together.

    Stock PyTorch runs in bf16. It is a failure if the losses differ, and none if we are slow.
    """

    def timed(contender: str, precision: str) -> dict[str, Any]:
        options = ["--contenders", contender, "--precision", precision, "--steps", 4, "--json"]
        config = Path("benchmarks", "recipes", recipe.config)
        text = check.meshwright("bench", config, *options, *SHRUNK.split() * is_rehearsal)
        results, _ = json.JSONDecoder().raw_decode(text, ("\n" + text).index("\n{\n"))
        return results["lanes"]["as given"]["contenders"][contender]

    ours = timed("static", recipe.precision)
    speed, gib = ours["tokens_per_second"], ours["peak_memory_bytes"] / 2**30
    found = f"{speed:,.0f} tokens/s in {gib:.1f} GiB"
    if not is_rehearsal:
        found += (
            f", {speed / recipe.published:.2f} of {recipe.source}'s {recipe.published:,} on an H100"
        )
    try:
        stock = timed("eager" if is_rehearsal else "compiled", "bf16")
    except FailedError as error:
        raise FailedError(f"{found}. Stock PyTorch: {error}") from None
    gaps = [abs(a - b) / b for a, b in zip(ours["losses"], stock["losses"], strict=True)]
    found += (
        f". That is {speed / stock['tokens_per_second']:.2f} of stock PyTorch's speed, where the "
        f"aim is {LEAD_OVER_STOCK}. The losses differ by {max(gaps):.1e}"
    )
    if not all(gap < LOSS_TOLERANCE for gap in gaps):
        raise FailedError(found)
    return found


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    found: str
    log: str


def attempt(name: str, work: Callable[[Check], str], deadline: float, compiles: bool) -> Result:
    began = time.monotonic()
    check = Check(deadline, compiles)
    try:
        passed, found = True, work(check)
    except Exception as error:
        passed, found = False, f"{type(error).__name__}: {error}"
    took = time.monotonic() - began
    print(f"{name}: {'passed' if passed else 'FAILED'} in {took:.0f} s. {found}", flush=True)
    return Result(name, passed, took, found, check.log)


def report(title: str, results: list[Result]) -> str:
    rows = [
        f"| {r.name} | {'passed' if r.passed else 'FAILED'} | {r.seconds:.0f} |" for r in results
    ]
    details = [
        f"## {r.name}\n\n````text\n{r.found}\n\n{r.log}````"
        for r in sorted(results, key=lambda result: result.passed)
    ]
    table = "\n".join(["| Check | | Seconds |", "|---|---|---|", *rows])
    return "\n\n".join([f"# {title}", table, *details]) + "\n"


def results_of(part: str, model: str | None, rehearses: bool) -> Iterator[Result]:
    began = time.monotonic()
    ends = [began + end * (5 if rehearses else 1) for end in (CHECKS_END, RACE_END, RECIPE_END)]
    if part in RECIPES:
        yield attempt(part, partial(race_recipe, RECIPES[part], rehearses), ends[2], not rehearses)
        return
    checks = {
        "CUDA tests, with several ranks and NCCL": tests,
        "verify in fp32": partial(verify, "fp32"),
        "verify in bf16": partial(verify, "bf16"),
        "train and resume": partial(train, model),
    }
    with ThreadPoolExecutor(len(checks)) as pool:
        yield from pool.map(lambda c: attempt(*c, ends[0], not rehearses), checks.items())
    yield attempt("race", partial(race, rehearses), ends[1], not rehearses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("report", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--parts", type=lambda names: names.split(","), default=PARTS)
    arguments = parser.parse_args()
    for part in (part for part in arguments.parts if part not in PARTS):
        parser.error(f"there is no part {part!r}. Give some of {','.join(PARTS)}")
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    results = [attempt("machine", describe, time.monotonic() + CHECKS_END, False)]
    if not results[0].passed:
        arguments.report.write_text(report("No GPU, or a missing package", results))
    for part in arguments.parts if results[0].passed else ():
        machine = json.loads(results[0].found)
        title = machine["text"] + " (a rehearsal on the emulated device)" * machine["emulated"]
        for result in results_of(part, arguments.model, machine["emulated"]):
            results.append(result)
            arguments.report.write_text(report(title, results))
    print(f"the report is {arguments.report}")
    sys.exit(not all(result.passed for result in results))


if __name__ == "__main__":
    main()
