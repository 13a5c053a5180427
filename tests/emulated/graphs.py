"""CUDA graphs. A replay repeats each operation on the very tensors that it had when recorded.

So whatever the host has decided or computed is frozen, as on a GPU. While recording, a wait for the
device raises. Afterwards the results hold NaN or -1, since a real recording computes nothing.
"""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from emulated import waits


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        given = _tensors((args, kwargs))
        if any(t.is_cuda for t in (*given, *_tensors(results))):
            if any(t.is_cpu and t.ndim for t in given):
                raise RuntimeError(f"{func} uses the host's memory while a graph is recorded")
            known = {t.untyped_storage().data_ptr() for t in given}
            new = [t.untyped_storage().data_ptr() not in known for t in _tensors(results)]
            self.calls.append((func, args, kwargs or {}, _tensors(results), new))
        return results

    def replay(self):
        self.replays += 1
        with torch.no_grad():
            for func, args, kwargs, recorded, new in self.calls:
                results = func(*args, **kwargs)
                for work in (r for r in tree_leaves(results) if isinstance(r, torch.ScriptObject)):
                    dist.Work.unbox(work).wait()
                for target, result, is_new in zip(recorded, _tensors(results), new):
                    if is_new:
                        target.copy_(result)


@contextmanager
def graph(cuda_graph, capture_error_mode="global"):
    with waits.counting_host_waits() as found, cuda_graph:
        yield
    if found:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {found}")
    for *_, recorded, new in cuda_graph.calls:
        for tensor in (t for t, is_new in zip(recorded, new) if is_new):
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


def install():
    vars(torch.cuda).update(CUDAGraph=CUDAGraph, graph=graph)
