"""Real processes on CUDA devices, joined by NCCL as a user's job is."""

import faulthandler
import os
import time
from functools import partial

import cloudpickle

from meshwright.errors import MeshwrightError
from meshwright.train.launch.processes import launch

SECONDS_A_CASE, JOBS = 90, 3


def run_cases(cases, size, devices):
    """For each name, what its function gave on each rank, or the error that ended the job.

    One job runs all the cases, since starting it takes longest. After a failure, another goes on.
    """
    results, began = {name: {} for name in cases}, time.monotonic()

    def note(event):
        if isinstance(event, tuple):
            print(f"{event[0]}: rank {event[1]} is done after {time.monotonic() - began:.0f} s")
            results[event[0]][event[1]] = cloudpickle.loads(event[2])

    def unfinished():
        return [n for n, found in results.items() if isinstance(found, dict) and len(found) < size]

    for _ in range(JOBS):
        if not (left := unfinished()):
            break
        script = cloudpickle.dumps({name: cases[name] for name in left})
        try:
            launch(partial(_on_rank, script, devices), size, note)
        except MeshwrightError as error:
            results[(unfinished() or left)[0]] = error
    results |= {name: RuntimeError(f"{JOBS} jobs failed before this case") for name in unfinished()}
    return {
        name: found if isinstance(found, Exception) else [found[rank] for rank in range(size)]
        for name, found in results.items()
    }


def _on_rank(script, devices, place, send):
    """Each rank sees one device, as under `srun --gpus-per-task=1`."""
    os.environ["CUDA_VISIBLE_DEVICES"] = devices[place.rank % len(devices)]
    if len(devices) < place.world_size:
        # NCCL lets ranks share a GPU only if it takes them for separate hosts. They then use
        # its network code, over the loopback interface.
        os.environ.update(NCCL_HOSTID=f"host of rank {place.rank}", NCCL_NET="Socket")
    from meshwright.job.process_transport import join_job
    from meshwright.train.trainer.loop import leave_job

    for name, case in cloudpickle.loads(script).items():
        faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
        send((name, place.rank, cloudpickle.dumps(case())))
        join_job().largest(0)
    leave_job()


def join(place, send):
    from meshwright.job.process_transport import join_job

    join_job()
