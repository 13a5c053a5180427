"""Before anything is trained: all ranks have the same software, config, model and data."""

import importlib.metadata
import zlib
from pathlib import Path

from meshwright.comm.transport import Transport
from meshwright.train.config.run_config import RunConfig
from meshwright.version import VERSION

_MAY_DIFFER = {"model", "tokenizer", "data", "hardware", "no_effect", "strategy", "progress_bar"}
"""Hosts may keep their copies in other places. What is in them is compared."""


def agree_on_software(transport: Transport) -> None:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    code = zlib.crc32(b"".join(file.read_bytes() for file in files))
    found = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    versions = {f"version of {n}": v for n, v in ({"meshwright": VERSION} | found).items()}
    remedy = "Install the same packages on every host."
    transport.require_alike(versions | {"checksum of meshwright's code": code}, remedy)


def agree_on_config(transport: Transport, config: RunConfig) -> None:
    values = config.model_dump(mode="json", exclude=_MAY_DIFFER) | vars(config.strategy)
    transport.require_alike(values, "Start every host with the same config and flags.")
