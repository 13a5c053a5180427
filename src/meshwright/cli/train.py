"""`meshwright train`, and `meshwright eval`, which is a run with no training steps."""

import sys
from contextlib import closing, nullcontext, redirect_stdout

from pydantic_core import to_json

from meshwright.cli.display import TrainingDisplay, is_main, on_main
from meshwright.cli.options import AsJson, Devices, with_run_options
from meshwright.job.launcher import RankInfo
from meshwright.train import start
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import load_evaluation_config
from meshwright.train.events import Warned, as_record


@with_run_options
def train(config: RunConfig, devices: Devices = None) -> None:
    """Train a model, on local processes or inside a torchrun job."""
    place = RankInfo.from_environment()
    with closing(TrainingDisplay(config)) as display:
        try:
            start.train(config, place, devices, on_main(place, display))
        except (KeyboardInterrupt, SystemExit):
            if is_main(place) and not display.has_finished:
                display(Warned("stopped without a new save. Whole checkpoints are kept."))
            raise


def _evaluate(config: RunConfig, devices: Devices = None, as_json: AsJson = False) -> None:
    """Show the loss and perplexity of a model, or of the newest checkpoint in a run's folder."""
    place = RankInfo.from_environment()
    elsewhere = redirect_stdout(sys.stderr) if as_json else nullcontext()
    with elsewhere, closing(TrainingDisplay(config)) as display:
        start.train(config, place, devices, on_main(place, display))
    if as_json and display.evaluations:
        print(to_json(as_record(display.evaluations[0]), indent=2, inf_nan_mode="null").decode())


evaluate = with_run_options(_evaluate, load_evaluation_config)
