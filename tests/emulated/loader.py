"""Building the device's C++ part, and attaching it around the import of torch."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")


def attach_when_torch_is_imported():
    """A CUDA build of torch is left alone, since it has registered the real device."""
    version = importlib.metadata.version
    if not version("torch").endswith("+cpu"):
        return
    # The command line takes a "+cpu" build to have no GPU, without asking it.
    importlib.metadata.version = lambda name: version(name).removesuffix("+cpu" * (name == "torch"))
    sys.meta_path.insert(0, _Importer())


class _Importer:
    """torch looks for its CUDA hooks once, so the library goes first and the patches last."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def with_device(module):
            if not visible_devices():
                return execute(module)
            library()
            execute(module)
            importlib.import_module("emulated.runtime").install()

        spec.loader.exec_module = with_device
        return spec


def visible_devices():
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    return sum(name.strip().isdecimal() for name in names)


@functools.cache
def library():
    """Built once for each source and each torch, and kept in the user's cache folder."""
    torch = Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent
    key = _SOURCE.read_bytes() + bytes(torch) + (torch / "version.py").read_bytes()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshwright-tests"
    path = folder / f"emulated-cuda-{hashlib.sha256(key).hexdigest()[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _build(torch, path.with_suffix(".part")).rename(path)
    return ctypes.CDLL(str(path))


def _build(torch, path):
    command = [
        *(os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", path),
        *(f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"),
        *("-lc10", "-ltorch_cpu", "-w"),
    ]
    subprocess.run(command, check=True)
    return path
