"""Packages that only some features need."""

import importlib
from typing import Any

from meshwright.errors import InputError


def diffusion_extra(module: str, purpose: str) -> Any:
    """Import a module of diffusers or pillow, or say how to get it."""
    return import_extra(module, purpose, "diffusion")


def import_extra(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = "pillow" if module.startswith("PIL") else module
        raise InputError(
            f"{purpose} needs {package}, which cannot be imported ({error}). In a clone of "
            f'meshwright, run: pip install ".[{extra}]"'
        ) from error
