"""Finding a process's place and its GPU, under torchrun and under Slurm's srun."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from meshwright.errors import MeshError
from meshwright.job.launcher import RankInfo, slurm_rendezvous
from meshwright.job.process_groups import local_device

SRUN = {
    "SLURM_JOB_ID": 4711,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NODELIST": "gpu[007-009,012],login",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4,2",
    "SLURM_STEP_NUM_TASKS": 30,
    "SLURM_NODEID": 3,
    "SLURM_PROCID": 26,
    "SLURM_LOCALID": 2,
}
TORCHRUN = {"RANK": 11, "WORLD_SIZE": 16, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 8}


@pytest.fixture
def given(monkeypatch):
    def set_all(variables):
        monkeypatch.setattr(os, "environ", {key: str(value) for key, value in variables.items()})

    return set_all


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, RankInfo(26, 30, 2, 4)),
        (SRUN | {"RANK": 26, "WORLD_SIZE": 30}, RankInfo(26, 30, 2, 4)),
        (SRUN | TORCHRUN, RankInfo(11, 16, 3, 8)),
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 1}, None),
        (SRUN | {"SLURM_PTY_PORT": 40000}, None),
    ],
    ids=["srun", "a wrapper", "srun torchrun", "a batch script", "one task", "a shell"],
)
def test_the_place_of_a_process(given, variables, place):
    given(variables)
    assert RankInfo.from_environment() == place


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[007-009,012],login", "gpu007"), ("a,b", "a"), ("r[1-2]n[03,05].ib", "r1n03.ib")],
)
def test_the_tasks_of_an_srun_meet_on_its_first_host(given, hosts, first):
    given(SRUN | {"SLURM_STEP_NODELIST": hosts})
    meeting = slurm_rendezvous(RankInfo.from_environment())
    given(SRUN | {"SLURM_STEP_ID": 1})
    assert meeting["MASTER_ADDR"] == first
    assert meeting["MASTER_PORT"] != slurm_rendezvous(RankInfo.from_environment())["MASTER_PORT"]


@pytest.mark.parametrize(
    ("variables", "visible", "index"),
    [
        (TORCHRUN, 8, 3),
        (TORCHRUN | {"CUDA_VISIBLE_DEVICES": 3}, 1, 0),
        (SRUN, 8, 2),
        (SRUN, 1, 0),
        ({"RANK": 11, "WORLD_SIZE": 16}, 8, 3),
        (TORCHRUN, 4, None),
        (TORCHRUN, 1, None),
    ],
)
def test_each_process_takes_its_own_gpu(given, monkeypatch, variables, visible, index):
    answers = {"is_available": True, "device_count": visible, "current_device": 0, "set_device": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    given(variables)
    if index is None:
        with pytest.raises(MeshError, match=f"8 processes were started on a host with {visible}"):
            local_device()
    else:
        assert local_device() == torch.device("cuda", index)


SCRIPT = """
import meshwright as mw
mesh = mw.init_mesh(dp=-1)
print(mesh.rank, mesh.transport.all_gather_object(mesh.rank), flush=True)
input()
"""


def test_the_tasks_of_an_srun_on_one_host_form_a_job_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": port}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    tasks = []
    for rank in range(2):
        own = SRUN | job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "CUDA_VISIBLE_DEVICES": ""}
        variables = os.environ | {key: str(value) for key, value in own.items()}
        tasks.append(subprocess.Popen([sys.executable, "-c", SCRIPT], env=variables, **pipes))
    try:
        assert [task.stdout.readline() for task in tasks] == ["0 [0, 1]\n", "1 [0, 1]\n"]
        sockets = [s for task in tasks for s in psutil.Process(task.pid).net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    finally:
        for task in tasks:
            task.kill()
            task.communicate()
