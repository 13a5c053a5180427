"""A digest of meshwright's own code, by which caches and hosts notice another version of it."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent


@cache
def source_digest(*packages: str) -> str:
    """Of the modules in these `packages`, such as "planner", or with none of all modules."""
    files = sorted(file for name in packages or [""] for file in (_PACKAGE / name).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
