"""Frozen weights that a checkpoint can omit, because the files that they came from still have them.

Being frozen is not enough: a weight may have been loaded from a checkpoint, or written by the
model's own code. So each rank compares the bits of its shares with those that it started with.
"""

from pathlib import Path

from meshwright.api.specification import Specification
from meshwright.api.state.replicas import Checksum
from meshwright.checkpoint.index import Omitted
from meshwright.errors import OmittedWeightsError
from meshwright.runtime.store import Store


class StartingWeightsWatch:
    """Make it before the first step, while the parameters `origin.names` have the files' values."""

    def __init__(self, spec: Specification, store: Store, origin: Omitted) -> None:
        self._store, self.origin, self._checksum = store, origin, Checksum()
        frozen = (name for name in origin.names if not spec.parameters[name].requires_grad)
        self._at_start = {name: self._checksum(store.share(name)) for name in frozen}

    def unchanged(self) -> Omitted | None:
        """Those that a checkpoint may omit now, if any. Every rank calls this."""
        if not self._at_start:
            return None
        store = self._store
        own = (self._checksum(store.share(name)) != was for name, was in self._at_start.items())
        changed = store.transport.largest(*own)
        names = tuple(name for name, differs in zip(self._at_start, changed) if not differs)
        return self.origin._replace(names=names) if names else None


def check_recoverable(folder: Path, omitted: Omitted, ours: Omitted | None) -> None:
    """`ours` are the weights that the run which loads `folder` has from its own starting files."""
    if ours is None:
        fault = "this run did not start from"
    elif ours.checksum != omitted.checksum:
        fault = f"{ours.model} does not have now"
    elif lacking := {*omitted.names}.difference(ours.names):
        fault = f"this run does not take {min(lacking)} from"
    else:
        return
    raise OmittedWeightsError(
        f"the checkpoint {folder} holds only what was trained. The rest are the weights that were "
        f"then in {omitted.model}, which {fault}. {OmittedWeightsError.remedy}"
    )
