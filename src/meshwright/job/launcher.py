"""A process's rank in its job, as torchrun or Slurm's srun tells it. This does not load torch."""

import os
import re
from dataclasses import dataclass

from meshwright.errors import InputError

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 30000)
"""Below those that Linux hands out by itself."""


@dataclass(frozen=True)
class RankInfo:
    """One process among the ranks of a job, and among those of its host."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def from_environment(cls) -> "RankInfo | None":
        """None outside a job. torchrun's variables come first, since srun may have started it."""
        task = _slurm_task()
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return task
        rank, world_size = _number("RANK"), _number("WORLD_SIZE")
        if task is None or (task.rank, task.world_size) != (rank, world_size):
            task = cls(rank, world_size, rank, 1)
        local_rank = _number("LOCAL_RANK", task.local_rank)
        return cls(rank, world_size, local_rank, _number("LOCAL_WORLD_SIZE", task.local_world_size))

    def environment(self) -> dict[str, str]:
        return {name.upper(): str(value) for name, value in vars(self).items()}


def is_slurm_task() -> bool:
    """Whether srun has started this process as one of several.

    A batch script is not one, although it has SLURM_NTASKS, and neither is a shell of `srun --pty`.
    """
    return _number("SLURM_STEP_NUM_TASKS", 1) > 1 and "SLURM_PTY_PORT" not in os.environ


def _slurm_task() -> RankInfo | None:
    if not is_slurm_task():
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    on_hosts = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    here = on_hosts[min(_number("SLURM_NODEID"), len(on_hosts) - 1)]
    rank, world_size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
    return RankInfo(rank, world_size, _number("SLURM_LOCALID"), here)


def slurm_rendezvous(place: RankInfo) -> dict[str, str]:
    """Where the tasks of an srun meet: on its first host, at a port that the step's number gives.

    The hosts are listed as in `gpu[007-009,012],login`.
    """
    hosts = os.environ.get("SLURM_STEP_NODELIST", "")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    step = 31 * _number("SLURM_JOB_ID") + _number("SLURM_STEP_ID")
    return {
        "MASTER_ADDR": LOOPBACK if place.local_world_size == place.world_size else first,
        "MASTER_PORT": str(_PORTS[step % len(_PORTS)]),
    }


def on_loopback() -> dict[str, str]:
    """The variables that keep the sockets of a job on one host off the network."""
    interface = "lo0" if os.uname().sysname == "Darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f'the variable {name} is "{text}". Set it to a number, or unset it.')
    return int(text)
