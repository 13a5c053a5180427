"""The loss on held-out samples."""

from collections.abc import Callable

from meshwright.api.dist_model import DistModel
from meshwright.train.workload import HeldOut


def held_out_loss(
    run: DistModel, samples: HeldOut, batch_size: int, after_batch: Callable[[], object]
) -> float:
    """Every rank calls this. It leaves the run in eval mode."""
    total = 0.0
    run.eval()
    for first in range(0, samples.count, batch_size):
        last = min(first + batch_size, samples.count)
        total += float(run(samples.read(slice(first, last)))) * (last - first)
        after_batch()
    return total / samples.count
