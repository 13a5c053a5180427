"""`meshwright train`."""

from contextlib import closing

from meshwright.cli.display import TrainingDisplay
from meshwright.cli.options import with_run_options
from meshwright.train.config import RunConfig
from meshwright.train.job import Place
from meshwright.train.start import start


@with_run_options
def train(config: RunConfig) -> None:
    """Train a language model on text, on local processes or inside a torchrun job."""
    place = Place.from_environment()
    if place is not None and place.rank != 0:
        start(config, place, lambda event: None)
        return
    with closing(TrainingDisplay(config.steps)) as display:
        start(config, place, display)
