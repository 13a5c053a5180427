"""Starting torch.distributed, and making its groups at a cost that does not grow with the job."""

import atexit
import os
import resource
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshwright.backends.registry import backend_of
from meshwright.errors import MeshError
from meshwright.job.launcher import LOOPBACK, RankInfo, is_slurm_task, on_loopback, slurm_rendezvous

Ranks = tuple[int, ...]
_ONE_EACH = 'Start one for each GPU, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
_SHARED_GPU = ("Duplicate GPU", "using the same GPU")
"""NCCL's words for it, in older and in newer releases."""
_ON_GPUS = {
    # Or each rank opens a socket to every other, although it speaks to a few.
    "TORCH_GLOO_LAZY_INIT": "1",
    # Only with this does NCCL promise that communicators which run at once cannot deadlock.
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
}


def local_device() -> torch.device:
    """This process's device, which becomes the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    place, visible = RankInfo.from_environment(), torch.cuda.device_count()
    index = torch.cuda.current_device()
    has_its_own = visible == 1 and (is_slurm_task() or "CUDA_VISIBLE_DEVICES" in os.environ)
    if place is not None and not has_its_own:
        if place.local_world_size > visible:
            raise MeshError(
                f"{place.local_world_size} processes were started on a host with {visible} GPUs. "
                f"{_ONE_EACH}"
            )
        index = place.local_rank % visible
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def start_default_group(place: RankInfo, timeout: timedelta | None) -> None:
    device = local_device()
    on_gpu = device.type == "cuda"
    defaults = _ON_GPUS if on_gpu else {}
    meets_here = False
    if is_slurm_task():
        defaults = defaults | place.environment() | slurm_rendezvous(place)
        meets_here = "MASTER_ADDR" not in os.environ and defaults["MASTER_ADDR"] == LOOPBACK
    os.environ.update(defaults | (on_loopback() if meets_here else {}) | dict(os.environ))
    _allow_many_sockets()
    _store = None
    if meets_here and place.rank == 0:
        address = LOOPBACK, int(os.environ["MASTER_PORT"])
        _store = serve_store(socket.create_server(address, backlog=socket.SOMAXCONN).detach())
    try:
        dist.init_process_group(
            backend_of(device.type).process_group,
            timeout=timeout,
            device_id=device if on_gpu else None,
        )
    except dist.DistBackendError as error:
        if not any(words in str(error) for words in _SHARED_GPU):
            raise
        raise MeshError(f"several processes were started on one GPU. {_ONE_EACH}") from error
    atexit.register(_leave_job)


def serve_store(descriptor: int) -> object:
    """Serve the job's store on a listening socket. `init_process_group` shares this server.

    Left to itself, torch's store listens on every interface.
    """
    os.set_inheritable(descriptor, False)
    return dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def _allow_many_sockets() -> None:
    """Rank 0 hears from every rank, and the usual soft limit is 1,024 open files."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS reports no hard limit, and refuses to go that far
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _leave_job() -> None:
    # After an uncaught exception the others may be inside a collective, and closing would block.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def new_groups(groups: Iterable[Ranks], timeout: timedelta | None) -> dict[Ranks, Any]:
    """The process groups of those that this rank is in. Every rank gives the same sorted tuples.

    Under NCCL, making one group splits the whole job's communicator. So one split makes as many
    groups as do not overlap: all of those along a mesh axis.
    """
    rank, made = dist.get_rank(), {}
    if dist.group.WORLD.bound_device_id is None:  # type: ignore[union-attr]
        made = {ranks: dist.new_group(list(ranks), timeout) for ranks in sorted(groups)}
        return {ranks: group for ranks, group in made.items() if rank in ranks}
    for parts in _partitions(groups):
        # torch names a group by how many a rank has, so every rank must get one from each split.
        alone = set(range(dist.get_world_size())).difference(*parts)
        split = [*map(list, parts), *([other] for other in sorted(alone))]
        group = dist.split_group(split_ranks=split, timeout=timeout)
        made |= {ranks: group for ranks in parts if rank in ranks}
    return made


def _partitions(groups: Iterable[Ranks]) -> list[list[Ranks]]:
    """Lists of groups that have no rank in common. Those of one size and stride come together."""
    found: list[tuple[set[int], list[Ranks]]] = []
    for ranks in sorted(groups, key=lambda ranks: (len(ranks), ranks[-1] - ranks[0], ranks)):
        if not (free := [entry for entry in found if entry[0].isdisjoint(ranks)]):
            found += (free := [(set(), [])])
        free[0][0].update(ranks)
        free[0][1].append(ranks)
    return [parts for _, parts in found]
