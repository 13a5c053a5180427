"""Real gloo processes that are started once and then run many tests."""

import os
import tempfile
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import wait

import cloudpickle

from support import forks

TIMEOUT_SECONDS = 600


class Workers:
    """`workers.run(fn, *args)` calls `fn` on every rank, and gives the list of results.

    Ranks whose numbers differ in one bit, as neighbours along a mesh axis do, have different hash
    seeds.
    """

    def __init__(self, size):
        self.size = size
        self._processes = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.size):
            ours, theirs = Pipe()
            arguments = (rank, self.size, f"{self._folder.name}/store", theirs, dict(os.environ))
            with forks.context(forks.HASH_SEEDS[rank.bit_count() % 2]) as forking:
                self._processes.append(forking.Process(target=_serve, args=arguments))
                self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, fn, *args, **kwargs):
        if not self._processes:
            self._start()
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps((fn, args, kwargs)))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, TIMEOUT_SECONDS)
                assert ready, f"the ranks {[self._pipes.index(p) for p in waiting]} hang"
                for pipe in ready:
                    done, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert done, f"rank {self._pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []


def _serve(rank, size, store, pipe, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            fn, args, kwargs = cloudpickle.loads(request)
            answer = cloudpickle.dumps((True, fn(*args, **kwargs)))
        except BaseException:
            answer = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)
