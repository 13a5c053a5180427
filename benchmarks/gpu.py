"""Everything that needs a real GPU, in one run that goes on past failures and writes one report.

    python benchmarks/gpu.py REPORT.md [--model FOLDER]

It installs nothing and needs no network. The checks run side by side, and then the race has the
GPU to itself. `--model` is a pretrained model for `train`, in place of a small fresh Llama. On the
emulated device this is a rehearsal: nothing is compiled, and the race is a toy.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
CHECKS_END, RACE_END = 320, 460
"""Seconds from the start. A rehearsal has five times as long."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("report", type=Path)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    began = time.monotonic()
    results = [attempt("machine", describe, began + CHECKS_END, False)]
    title = "No GPU, or a missing package"
    if results[0].passed:
        machine = json.loads(results[0].found)
        rehearses = machine["emulated"]
        title = machine["text"] + " (a rehearsal on the emulated device)" * rehearses
        checks = {
            "CUDA tests, with several ranks and NCCL": tests,
            "verify in fp32": partial(verify, "fp32"),
            "verify in bf16": partial(verify, "bf16"),
            "train and resume": partial(train, arguments.model),
        }
        limits = [began + end * (5 if rehearses else 1) for end in (CHECKS_END, RACE_END)]
        with ThreadPoolExecutor(len(checks)) as pool:
            results += pool.map(lambda c: attempt(*c, limits[0], not rehearses), checks.items())
        results.append(attempt("race", partial(race, rehearses), limits[1], not rehearses))
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    arguments.report.write_text(report(title, results))
    print(f"the report is {arguments.report}")
    sys.exit(not all(result.passed for result in results))


if __name__ == "__main__":
    main()
