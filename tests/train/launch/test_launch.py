import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from support import forks
from train import rank_functions

from meshwright.errors import InputError
from meshwright.train.events import Warned
from meshwright.train.launch.processes import launch
from meshwright.train.launch.stopping import RunError

LAUNCHER = """
import signal
from meshwright.train.launch.processes import launch
from train import rank_functions

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
launch(rank_functions.sleep_with_a_child, 2, lambda event: print(event, flush=True))
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_ranks_form_a_job_that_listens_on_loopback_only():
    seen = []
    launch(rank_functions.describe, 2, seen.append)
    assert sorted(seen) == [(rank, rank, 2.0, {"127.0.0.1"}) for rank in range(2)]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)^rank 3 failed:\nTraceback.*ZeroDivisionError: at step 2$"),
        ("kill", "^rank 3 was ended by signal 9"),
        ("exit", "^rank 3 exited with status 3"),
    ],
)
def test_one_failure_ends_ranks_that_wait_in_a_collective_and_is_named(how, message):
    def launcher():
        pids = []
        with pytest.raises(RunError, match=message):
            launch(partial(rank_functions.fail_on_last_rank, how), 4, pids.append)
        return list(map(psutil.pid_exists, pids))

    assert forks.call(launcher) == [False] * 4


def test_bad_input_and_warnings_reach_the_launcher_as_plain_messages(capfd):
    seen = []
    with pytest.raises(InputError, match=r"^the ranks disagree$"):
        launch(rank_functions.warn_and_refuse, 1, seen.append)
    assert seen == [Warned("slow")]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_process_outlives_the_launcher(name):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", LAUNCHER]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(getattr(signal, name))
    deadline = time.monotonic() + 30
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    left = list(filter(is_alive, family))
    for process in left:
        process.kill()
    assert (len(family), left) == (4, [])
    assert launcher.returncode != 0


@pytest.mark.parametrize(
    ("how", "culprit", "message"),
    [
        ("busy", 1, r"held up by rank 1 on \S+, in stall \(.*rank_functions.py"),
        ("frozen", 1, "no answer from rank 1 on"),
        pytest.param("frozen", 0, "rank 0 on .* is frozen", marks=pytest.mark.slow),
        pytest.param("frozen in a save", 1, "no answer from rank 1 on", marks=pytest.mark.slow),
    ],
)
def test_a_stalled_rank_ends_the_job_and_is_named(how, culprit, message):
    with pytest.raises(RunError, match=f"step 7 has taken over 1 s.*{message}"):
        forks.call(partial(launch, partial(rank_functions.stall, how, culprit), 2, print))
