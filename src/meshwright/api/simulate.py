"""`simulate`, which runs the user's script as every rank of a job, in one process."""

import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meshwright.api.state_dicts import drop_saving, finish_saving
from meshwright.errors import InputError, MeshError
from meshwright.job import simulator
from meshwright.job.current import as_rank
from meshwright.job.process_mesh import ProcessMesh


def simulate(
    sizes: Mapping[str, int] | int,
    script: Callable[[ProcessMesh], Any] | str | os.PathLike[str],
) -> list[Any]:
    """Run a script as every rank of a job, on the CPU of this process. Gives each rank's result.

    Inside, `init_mesh` and `ProcessMesh` make meshes of the simulated job. Each rank has random
    generators of its own, which start as the caller's are. Nothing is compiled with Inductor.

    Args:
        sizes: The axes of the mesh, such as `{"dp": 2, "tp": 2}`, or a number of ranks along `dp`.
        script: A function of that mesh, or the path of a Python file, whose result is a dict of
            its global names.
    """
    if not isinstance(sizes, Mapping | int):
        raise MeshError(f'sizes is {sizes!r}. Give a number of ranks, or a dict like {{"dp": 2}}.')
    function = script if callable(script) else _function_of(script)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()

    def rewind_generators() -> None:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])

    def run(mesh: ProcessMesh) -> Any:
        rewind_generators()
        with as_rank(mesh.transport):
            mesh.open_groups()
            try:
                result = function(mesh)
                finish_saving(mesh.transport)
            finally:
                drop_saving(mesh.transport)
        return result

    try:
        return simulator.simulate(
            sizes if isinstance(sizes, Mapping) else {"dp": sizes}, run, compiles=False
        )
    finally:
        rewind_generators()


def _function_of(path: str | os.PathLike[str]) -> Callable[[ProcessMesh], dict[str, Any]]:
    """Not by `runpy`, which swaps `sys.modules["__main__"]` for all threads while it runs."""
    if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
        raise InputError(
            f"the script is {path!r}. Give a function of the mesh, or the path of a Python file."
        )
    code = compile(Path(path).read_bytes(), path, "exec")

    def run(_: ProcessMesh) -> dict[str, Any]:
        names: dict[str, Any] = {"__name__": "__main__", "__file__": os.fspath(path)}
        exec(code, names)
        return names

    return run
