"""Turns the failures of other libraries' loaders into one-line input errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from meshwright.errors import InputError


@contextmanager
def as_input_error(what: str, remedy: str) -> Iterator[None]:
    """Report a loader's failure as bad input, in one line.

    A damaged or missing file surfaces from transformers, the hub client, safetensors and
    tokenizers under many types that share no base, bare `Exception` among them.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what}: {_cause(error)}. {remedy}") from error


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it needs code from its own repository, which meshwright never runs"
    if "weights_only" in text:
        return "its pickle is damaged or holds more than tensors, and meshwright runs no such file"
    # Later sentences advise on arguments of transformers that the user cannot reach.
    return text.split(". ")[0].rstrip(".") or type(error).__name__
