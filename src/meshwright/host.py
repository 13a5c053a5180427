"""The cores, the memory and the cache folder of this machine. This module does not load torch."""

import os
from contextlib import suppress
from pathlib import Path


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_for(ranks: int) -> int:
    """Of each of the ranks on this host."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else max(count_cores() // ranks, 1)


def memory_bytes() -> int:
    """In a container, its limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def cache_folder() -> Path:
    if named := os.environ.get("MESHWRIGHT_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "meshwright")
