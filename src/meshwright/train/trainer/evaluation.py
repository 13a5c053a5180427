"""The mean loss over a validation or test split, with the next batch read ahead."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing

from meshwright.api.dist_model import DistModel
from meshwright.comm.transport import Transport
from meshwright.data.prefetch import read_ahead
from meshwright.train.tasks.base import HeldOut


def raise_if_unreadable(batch: object, transport: Transport) -> None:
    """`read_ahead` gives an error in place of a batch. Raise any rank's, on all ranks."""
    with transport.failing_together():
        if isinstance(batch, Exception):
            raise batch


def held_out_loss(
    run: DistModel,
    transport: Transport,
    samples: HeldOut,
    batch_size: int,
    after_batch: Callable[[], object],
) -> dict[str, float]:
    """The loss and its metrics, by name. Every rank calls this. It leaves the run in eval mode.

    Only the rank that reads a damaged sample knows of it. So while one batch is computed, the ranks
    agree whether all have read the next.
    """
    ranges = (slice(first, first + batch_size) for first in range(0, samples.count, batch_size))
    counted = [at for at in ranges if samples.weight(at)]  # The mean of no terms would be NaN.
    totals: defaultdict[str, float] = defaultdict(float)
    run.eval()
    with closing(read_ahead(samples.read, counted)) as batches:
        following = next(batches)
        unreadable = transport.start_largest(isinstance(following, Exception))
        for at in counted:
            batch = following
            if unreadable()[0]:
                raise_if_unreadable(batch, transport)
            if at != counted[-1]:
                following = next(batches)
                unreadable = transport.start_largest(isinstance(following, Exception))
            for name, value in {"loss": run(batch), **run.metrics}.items():
                totals[name] += float(value) * samples.weight(at)
            after_batch()
    return {name: total / samples.weight(slice(None)) for name, total in totals.items()}
