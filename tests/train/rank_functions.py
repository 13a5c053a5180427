"""What the ranks do in the launcher's tests. Workers import this module by name."""

import os
import signal
import subprocess
import sys
import time
import warnings

import psutil

from meshwright.errors import BatchError, MeshwrightWarning


def _join():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return dist, torch.ones(())


def describe(place, report):
    dist, one = _join()
    dist.all_reduce(one)
    connections = psutil.Process().net_connections()
    listening = {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}
    report((place.rank, dist.get_rank(), one.item(), listening))
    dist.barrier()
    dist.destroy_process_group()


def fail_on_last_rank(how, place, report):
    dist, one = _join()
    report(os.getpid())
    dist.barrier()
    if place.rank == place.world_size - 1:
        if how == "raise":
            raise ZeroDivisionError("at step 2")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(3)
    dist.all_reduce(one)


def warn_and_refuse(place, report):
    warnings.warn("slow", MeshwrightWarning, stacklevel=1)
    raise BatchError("the ranks disagree")


def sleep_with_a_child(place, report):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    report("ready")
    time.sleep(600)


def die_while_saving(config, step, place, report):
    from meshwright.checkpoint import writing
    from meshwright.train.trainer.loop import train_rank

    append = writing._append

    def dying(file, path, data):
        if path.name.startswith("__1_") and path.parent.name == f"checkpoint-{step}":
            os.kill(os.getpid(), signal.SIGKILL)
        return append(file, path, data)

    writing._append = dying
    train_rank(config, place, report, report)


def stall(how, culprit, place, report):
    from meshwright.job.process_transport import join_job
    from meshwright.train.launch.watchdog import Watchdog

    transport = join_job()
    watchdog = Watchdog(transport, 1, report)
    transport.all_gather_object(None)
    watchdog.expect("step 7", slow=how == "frozen in a save")
    if place.rank == culprit:
        if how.startswith("frozen"):
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)
    transport.largest(1)
