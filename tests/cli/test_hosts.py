"""Two hosts, each a network namespace that the test makes for itself."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from cli.harness import environment, read_metrics, run

FIRST, SECOND = "10.231.0.1", "10.231.0.2"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("needs root and iproute2")
    names = [f"meshwright-{os.getpid()}-{number}" for number in range(2)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
        except subprocess.CalledProcessError:
            pytest.skip("cannot make a network namespace")
        peer = ("peer", "name", "wire", "netns", names[1])
        ip("-n", names[0], "link", "add", "name", "wire", "type", "veth", *peer)
        for name, address in zip(names, (FIRST, SECOND)):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in "lo", "wire":
                ip("-n", name, "link", "set", "dev", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def kill_all(agent):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    agent.wait()


@pytest.mark.slow
def test_a_job_loses_a_host_and_finishes_from_its_checkpoint(hosts, tiny_folder, tmp_path):
    train = ["train", "--model", tiny_folder, "--steps", 300, "--batch-size", 4, "--seq-len", 16]
    train += ["--no-compile", "--sharding-stage", 1, "--save-every", 10, "--set", "timeout=10"]
    out, agents = tmp_path / "out", []
    try:
        for name, address in zip(hosts, (FIRST, SECOND)):
            waits = "last_call_timeout=10,keep_alive_interval=2"
            command = [
                *("ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes", "1:2", "--nproc-per-node", 1, "--max-restarts", 3),
                *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"{FIRST}:29400"),
                *("--rdzv-conf", f"is_host={int(address == FIRST)},{waits}"),
                *("--local-addr", address, "-m", "meshwright", *train, "--out", out),
            ]
            with (tmp_path / address).open("w") as log:
                variables = {**environment(), "GLOO_SOCKET_IFNAME": "wire"}
                agents.append(
                    subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)
                )
        end = time.monotonic() + 300
        while not list(out.glob("checkpoint-*/checkpoint.json")) and time.monotonic() < end:
            assert agents[0].poll() is None, (tmp_path / FIRST).read_text()
            time.sleep(0.02)
        # As when its power fails, the host goes without closing its connections.
        ip("-n", hosts[1], "link", "set", "dev", "wire", "down")
        kill_all(agents[1])
        status = agents[0].wait(400)
    finally:
        for agent in agents:
            kill_all(agent)
    shown = (tmp_path / FIRST).read_text()
    assert status == 0, shown
    for part in "mesh  dp=2", "no answer from rank 1", "mesh  dp=1", "resumed after step":
        assert part in shown, shown
    run(*train, "--mesh", "dp=1", "--out", tmp_path / "unbroken")
    found, expected = ([m["loss"] for m in read_metrics(p)] for p in (out, tmp_path / "unbroken"))
    assert len(found) == 300 and found == pytest.approx(expected, rel=1e-5)
