"""The back end "nccl" of torch.distributed: gloo, on the emulated device's memory.

It lets real processes run on the device. NCCL's rules of order are in `static/nccl_order.py`.
"""

import warnings
from collections import deque
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.utils._pytree import tree_map_only

from emulated.kernels import host_alias

_library = torch.library.Library("c10d", "IMPL")
_recent = deque(maxlen=64)
"""If gloo's own thread freed a call's tensors, it would wait for the GIL with its queue locked."""


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)

    @property
    def supports_splitting(self):
        return False


def _on_host_memory(name):
    kernel = torch.library.get_kernel(name, "CUDA")

    def run(keys, *args, **kwargs):
        owners = {}

        def lend(tensor):
            alias = host_alias(tensor)
            owners[id(alias)] = tensor
            return alias

        args = tree_map_only(torch.Tensor, lend, args)
        results = kernel.call_boxed(keys, *args, **kwargs)
        _recent.append((args, results))
        return tree_map_only(torch.Tensor, lambda alias: owners.get(id(alias), alias), results)

    _library.impl(name, run, "CUDA", with_keyset=True, allow_override=True)


def _split_group(parent_pg=None, split_ranks=None, timeout=None, **_):
    """Every rank of the job calls it, and a rank can be in only one of the new groups."""
    assert parent_pg in (None, dist.group.WORLD) and dist.group.WORLD.bound_device_id is not None
    assert len(set().union(*split_ranks)) == sum(map(len, split_ranks))
    groups = [(ranks, dist.new_group(ranks, timeout)) for ranks in split_ranks]
    return next((group for ranks, group in groups if dist.get_rank() in ranks), None)


def install():
    dist.split_group = device_mesh.split_group = _split_group
    distributed_c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    distributed_c10d._get_split_source = lambda group: None  # each group connects by itself
    distributed_c10d._NCCL_AVAILABLE = True
    torch._C._nccl_version = lambda: 2 << 32 | 27 << 16  # which the profiler notes
    torch._C._nccl_version_suffix = lambda: b""
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # of kernels that are overridden
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and has(name, "CUDA"):
                _on_host_memory(name)
