"""Sends a run's metrics to Weights & Biases and MLflow. This module does not load torch.

Each client works on a thread of its own, so one that is slow or fails holds up no step. Where it
sends to is set as its own documentation says, such as by WANDB_PROJECT or MLFLOW_TRACKING_URI.
"""

import importlib.util
import json
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from pydantic_core import to_jsonable_python

from meshwright.errors import InputError, warn
from meshwright.extras import import_extra
from meshwright.files import replace_file
from meshwright.train.config.run_config import RunConfig
from meshwright.train.run_folder import METRICS, TRACKERS

VERSION = 1
_PROJECT = "meshwright"
_CLOSING_SECONDS = 60.0
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@dataclass(frozen=True)
class _Start:
    """`earlier` is the id of the tracked run to go on with, if there is one."""

    folder: Path
    config: Mapping[str, Any]
    earlier: str | None


class _Client(Protocol):
    id: str

    def __init__(self, module: Any, start: _Start) -> None: ...

    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def end(self, has_failed: bool) -> None: ...


class _Wandb:
    def __init__(self, wandb: Any, start: _Start) -> None:
        self.id = start.earlier or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", start.folder.resolve().name),
            dir=os.environ.get("WANDB_DIR", start.folder),
            id=self.id,
            resume="allow",
            config=dict(start.config),
            settings=wandb.Settings(console="off", silent=True, login_timeout=10),
        )
        # Its own count of steps cannot go back, as a run does that resumes from a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def end(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class _Mlflow:
    def __init__(self, mlflow: Any, start: _Start) -> None:
        self._entities, self._client = mlflow.entities, mlflow.MlflowClient()
        if start.earlier is not None and self._has(start.earlier, mlflow.MlflowException):
            self.id = start.earlier
            self._client.update_run(self.id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")) is None:
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
        run = self._client.create_run(experiment, run_name=start.folder.resolve().name)
        self.id = run.info.run_id
        given = ((key, value) for key, value in start.config.items() if value is not None)
        self._client.log_batch(self.id, params=[self._entities.Param(k, str(v)) for k, v in given])

    def _has(self, run: str, errors: Any) -> bool:
        try:
            return self._client.get_run(run).info.lifecycle_stage == "active"
        except errors as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        now = time.time_ns() // 1_000_000
        metrics = [self._entities.Metric(key, value, now, step) for key, value in numbers.items()]
        self._client.log_batch(self.id, metrics)

    def end(self, has_failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


_CLIENTS: dict[str, type[_Client]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def check_installed(names: Collection[str]) -> None:
    """Refuse at once what could not work, without the seconds that importing a client takes."""
    for name in (name for name in names if name in _CLIENTS):
        if importlib.util.find_spec(name) is None:
            import_extra(name, f"report_to {name}", name)
    has_store = os.environ.get("MLFLOW_TRACKING_URI") or importlib.util.find_spec("sqlalchemy")
    if "mlflow" in names and not has_store:
        raise InputError(
            "report_to has mlflow, and MLFLOW_TRACKING_URI is not set. Set it to your server's "
            "address, or for a local database run: pip install mlflow"
        )


class Trackers:
    """The trackers of a run that goes on after step `done`. Only rank 0 has them."""

    def __init__(self, config: RunConfig, folder: Path, done: int) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._ids = _read_ids(folder) if done else {}
        self._patience = min(_CLOSING_SECONDS, config.parallel.timeout / 2)
        self._failures: dict[str, Exception] = {}
        self._sinks: dict[str, tuple[threading.Thread, queue.SimpleQueue[Any]]] = {}
        values = to_jsonable_python(config.values())
        for name in (name for name in _CLIENTS if name in config.logging.report_to):
            for variable, value in _NO_TELEMETRY.items():
                os.environ.setdefault(variable, value)
            module = import_extra(name, f"report_to {name}", name)  # Not beside torch's imports.
            begin = partial(_CLIENTS[name], module, _Start(folder, values, self._ids.get(name)))
            items = queue.SimpleQueue[Any]()
            thread = threading.Thread(target=self._serve, args=(name, begin, items), daemon=True)
            self._sinks[name] = thread, items
            thread.start()

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._drop_failed()
        for _, items in self._sinks.values():
            items.put((step, numbers))

    def close(self, has_failed: bool) -> None:
        end = time.monotonic() + self._patience
        for _, items in self._sinks.values():
            items.put(has_failed)
        for name, (thread, _) in self._sinks.items():
            thread.join(max(end - time.monotonic(), 0))
            if thread.is_alive():
                self._failures[name] = TimeoutError(f"no answer in {self._patience:.0f} seconds")
        self._drop_failed()

    def _drop_failed(self) -> None:
        for name in (name for name in list(self._sinks) if name in self._failures):
            del self._sinks[name]
            cause = " ".join(str(error := self._failures[name]).split()).rstrip(".")
            warn(
                f"{name} has failed, and gets no more metrics: {cause or type(error).__name__}. "
                f"The run is not affected, and {self._folder / METRICS} has them all."
            )

    def _serve(
        self, name: str, begin: Callable[[], _Client], items: "queue.SimpleQueue[Any]"
    ) -> None:
        try:
            client = begin()
            with self._lock:
                self._ids[name] = client.id
                content = json.dumps({"version": VERSION, "ids": self._ids})
                replace_file(self._folder / TRACKERS, content.encode())
            while isinstance(item := items.get(), tuple):
                client.log(*item)
            client.end(item)
        except Exception as error:  # A client may raise anything, and must not end the run.
            self._failures[name] = error


def _read_ids(folder: Path) -> dict[str, str]:
    """With no such file, or a damaged one, new tracked runs begin."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads((folder / TRACKERS).read_bytes())
        if saved["version"] == VERSION:
            return dict(saved["ids"])
    return {}
