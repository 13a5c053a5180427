"""Real processes that start as forks of one server, which has imported torch and the rest."""

import atexit
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from multiprocessing import resource_tracker
from pathlib import Path
from unittest import mock

import cloudpickle

HASH_SEEDS = (5, 6)
"""A fork has the seed of its server, so there is a server for each."""


@cache
def _server(seed):
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["support.preloaded"])
    # Before Python 3.13, the server does not take its parent's path.
    path = filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])))
    variables = {"PYTHONPATH": os.pathsep.join(path), "PYTHONHASHSEED": str(seed)}
    with mock.patch.dict(os.environ, variables, CUDA_VISIBLE_DEVICES=""):
        server.ensure_running()
    return server


@contextmanager
def context(seed=HASH_SEEDS[0]):
    """Processes that are started inside hash strings with that seed."""
    connect = _server(seed).connect_to_new_process
    with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
        yield multiprocessing.get_context("forkserver")


def call(function):
    """The result of `function()` in a fork, where each `python -m meshwright...` is a fork too."""
    request = cloudpickle.dumps(function), dict(os.environ), os.getcwd()
    with context() as forking, ProcessPoolExecutor(1, forking) as pool:
        return pool.submit(_with_forking_popen, *request).result()


def _with_forking_popen(function, environment, folder):
    _set_environment(environment)
    os.chdir(folder)
    subprocess.Popen = _ForkingPopen
    return cloudpickle.loads(function)()


def _set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


class _ForkingPopen(subprocess.Popen):
    """The child gets its descriptors, folder and session as ever, and then skips the `exec`."""

    def __init__(self, command, **options):
        words = [word for word in command if word != "-P"]
        if words[:2] == [sys.executable, "-m"] and words[2].startswith("meshwright"):
            environment, kept = dict(options.get("env") or os.environ), options.get("pass_fds", ())
            options["preexec_fn"] = partial(_run_module, words[2:], environment, kept)
        super().__init__(command, **options)


def _run_module(arguments, environment, kept):
    import torch
    from huggingface_hub import constants

    edges = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
    for low, high in pairwise(edges):
        os.closerange(low + 1, high)
    # The tracker's pipe is closed now. Its messages would go to whatever socket takes its number.
    resource_tracker._resource_tracker.__init__()
    gc.enable()
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # as a new interpreter does
    atexit._clear()
    _set_environment(environment)
    # These two are read at import.
    constants.HF_HUB_OFFLINE = environment.get("HF_HUB_OFFLINE") == "1"
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", 1)))
    sys.argv, status = arguments, 0
    try:
        runpy.run_module(arguments[0], run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()  # As Python does at exit: it stops idle thread pools, then joins.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
