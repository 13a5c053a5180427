"""The host's work before step 1 and at a save, on a rank of a large job whose peers are made up.

    python benchmarks/start_up.py RANKS [RANKS ...]

It runs the trainer itself, with the real transport, in a fresh process for rank 0 and for the last
rank. Left out is what does not grow with the job, or is not the host's work: compiling, computing
and writing the weights, and time on the wire. For that last, `rounds` counts the messages between
hosts that each wait for the one before. Times are processor time of the whole process.
"""

import argparse
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

COMMON = {"steps": 1, "seq_len": 4096, "precision": "bf16", "hardware": "h100-80gb"}
QUIET = {"compile": False, "do_eval": False, "tensorboard": False, "peak_tflops": 989}
JOBS = {
    "Llama-2-7B, ZeRO-3": lambda ranks: {
        "model": "llama2-7b",
        "mesh": f"dp={ranks}",
        "sharding_stage": 3,
        "batch_size": ranks,
    },
    "Llama-2-70B, dp x tp8 x pp8": lambda ranks: {
        "model": "llama2-70b",
        "mesh": f"dp={ranks // 64},tp=8,pp=8",
        "sharding_stage": 1,
        "micro_batches": 16,
        "batch_size": ranks // 4,
    },
}
COLUMNS = ("start s", "step s", "save s", "GiB", "sockets", "groups", "rounds")


def on_rank(keys, rank, size, folder, announced):
    """The figures of `COLUMNS`, and what rank 0 has broadcast."""
    os.environ["MESHWRIGHT_CACHE"] = str(folder / "cache")
    from synthetic_peers import SyntheticPeers

    from meshwright.job.launcher import RankInfo
    from meshwright.runtime.executor import Executor
    from meshwright.train.config_loader import load_run_config
    from meshwright.train.events import Stepped
    from meshwright.train.resolving import resolved
    from meshwright.train.trainer import loop

    peers, marks, run = SyntheticPeers(rank, size, announced), {}, Executor.run

    def mark(name):
        marks.setdefault(name, (time.process_time() - peers.making_up, peers.rounds))

    def running(*arguments):
        mark("step")
        return run(*arguments)

    def report(event):
        if isinstance(event, Stepped):
            mark("save")

    config = resolved(
        load_run_config(None, {**COMMON, **QUIET, **keys, "out": folder / "run"}), size
    )
    with (
        warnings.catch_warnings(action="ignore"),
        peers.installed(),
        mock.patch.object(Executor, "run", running),
        mock.patch.object(loop.Metrics, "plot"),
    ):
        mark("start")
        loop.train_rank(config, RankInfo(rank, size, rank % 8, 8), report, print)
        mark("end")
    assert (folder / "run" / "checkpoint-1" / "checkpoint.json").exists()
    seconds = (later[0] - earlier[0] for earlier, later in pairwise(marks.values()))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    sockets = len(peers.peers - {rank})
    return (*seconds, memory, sockets, peers.groups, marks["step"][1]), announced


def measure(keys, size):
    with tempfile.TemporaryDirectory() as folder:
        announced = []
        for rank in 0, size - 1:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found = pool.submit(on_rank, keys, rank, size, Path(folder), announced)
                figures, announced = found.result()
            yield rank, figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ranks", type=int, nargs="+", help="multiples of 64")
    sizes = parser.parse_args().ranks
    if any(size < 1 or size % 64 for size in sizes):
        parser.error("give multiples of 64, the ranks of one replica of the larger model")
    print(f"{'job':28} {'ranks':>6} {'rank':>6}", *(f"{name:>8}" for name in COLUMNS))
    for name, keys in JOBS.items():
        for size in sizes:
            for rank, figures in measure(keys(size), size):
                cells = (f"{n:8.2f}" if isinstance(n, float) else f"{n:8}" for n in figures)
                print(f"{name:28} {size:6} {rank:6}", *cells, flush=True)


if __name__ == "__main__":
    main()
