"""The back end "nccl" of torch.distributed: gloo, on the emulated device's memory.

It lets real processes run on the device. NCCL's rules of order are in `support/nccl_order.py`.
"""

import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map_only

from emulated.kernels import host_alias

_library = torch.library.Library("c10d", "IMPL")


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
        return tree_map_only(torch.Tensor, lambda alias: owners.get(id(alias), alias), results)

    _library.impl(name, run, "CUDA", with_keyset=True, allow_override=True)


def install():
    distributed_c10d._NCCL_AVAILABLE = True
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # of kernels that are overridden
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and has(name, "CUDA"):
                _on_host_memory(name)
