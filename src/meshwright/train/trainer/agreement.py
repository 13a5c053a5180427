"""Before anything is trained, the ranks check that they have the same software and config."""

import importlib.metadata

from pydantic_core import to_jsonable_python

from meshwright.comm.transport import Transport
from meshwright.source_digest import source_digest
from meshwright.train.config.keys import PER_HOST
from meshwright.train.config.run_config import RunConfig
from meshwright.version import VERSION


def agree_on_software(transport: Transport) -> None:
    found = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    versions = {f"version of {n}": v for n, v in ({"meshwright": VERSION} | found).items()}
    remedy = "Install the same packages on every host."
    code = {"checksum of meshwright's code": source_digest()[:16]}
    transport.require_alike(versions | code, remedy)


def agree_on_config(transport: Transport, config: RunConfig) -> None:
    """Hosts may keep their files in different places. What is in them is compared later."""
    per_host = config.values(PER_HOST)
    values = to_jsonable_python({k: v for k, v in config.values().items() if k not in per_host})
    transport.require_alike(values, "Start every host with the same config and flags.")
