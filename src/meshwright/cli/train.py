"""`meshwright train`."""

from contextlib import closing

from meshwright.cli.display import TrainingDisplay
from meshwright.cli.options import Devices, with_run_options
from meshwright.job.launcher import Place
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import Warned
from meshwright.train.start import start


@with_run_options
def train(config: RunConfig, devices: Devices = None) -> None:
    """Train a model, on local processes or inside a torchrun job."""
    place = Place.from_environment()
    if place is not None and place.rank != 0:
        start(config, place, devices, lambda event: None)
        return
    with closing(TrainingDisplay(config)) as display:
        try:
            start(config, place, devices, display)
        except (KeyboardInterrupt, SystemExit):
            if not display.has_finished:
                display(Warned("stopped without a new save. Whole checkpoints are kept."))
            raise
