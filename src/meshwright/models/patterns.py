"""Names of modules and parameters as users write them: `mlp`, `layers.[0-3]` or `*_proj`."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from meshwright.errors import InputError


def is_inside(name: str, pattern: str) -> bool:
    """Whether the pattern matches whole parts of the dotted name, anywhere in it."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def ends_with(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{pattern}")


def unmatched(key: str, pattern: str, names: Collection[str], kind: str) -> InputError:
    """The error for a pattern of the config key `key` that matches none of the `names`."""
    parts = sorted({part for name in names for part in name.split(".") if not part.isdecimal()})
    near = ", ".join(difflib.get_close_matches(pattern, parts, 3, 0))
    return InputError(
        f'{key} has "{pattern}", which matches no {kind} of the model. Give parts of a name such '
        f"as {next(iter(names), 'model.layers.0')}. The nearest are {near}."
    )


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(is_inside(name, pattern) for pattern in patterns)
