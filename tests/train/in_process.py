"""The trainer without its launcher: in this process, or on workers that are started already."""

import math
import warnings

from meshwright.errors import MeshwrightError, MeshwrightWarning
from meshwright.job.launcher import RankInfo
from meshwright.train.config_loader import load_run_config
from meshwright.train.events import Warned, reporting_warnings
from meshwright.train.resolving import resolved
from meshwright.train.run_folder import earlier_run
from meshwright.train.trainer.loop import set_up_device, train_rank
from meshwright.train.trainer.metrics import read_records

SMALL = {"batch_size": 4, "seq_len": 16, "lr": 0.003, "compile": False, "tensorboard": False}


def configured(file=None, load=load_run_config, **keys):
    config = load(file, {"mesh": {"dp": 1}, **({} if file else SMALL), **keys})
    return resolved(config, None, earlier_run(config.checkpoint.out))


def on_rank(config):
    """This rank's events, and its error as the last."""
    events = []
    with reporting_warnings(events.append):
        warnings.simplefilter("always", MeshwrightWarning)
        try:
            set_up_device(config)
            train_rank(config, RankInfo(0, 1, 0, 1), events.append, print)
        except MeshwrightError as error:
            events.append(error)
    return events


def train(workers=None, **keys):
    """Rank 0's events. An error must have been raised on every rank."""
    config = configured(**keys)
    size = math.prod(config.parallel.mesh.values())
    by_rank = workers(size).run(on_rank, config) if size > 1 else [on_rank(config)]
    if isinstance(error := by_rank[0][-1], Exception):
        assert {str(events[-1]) for events in by_rank} == {str(error)}
        raise error
    return by_rank[0]


def warned(events):
    return " ".join(event.message for event in events if isinstance(event, Warned))


def logged(folder, key="loss", name="metrics.jsonl"):
    return [record[key] for record in read_records(folder / name)]


def checkpoints(folder):
    return sorted(int(path.parent.name[11:]) for path in folder.glob("check*/checkpoint.json"))
