"""The errors and the warning that meshwright raises. Importing this module does not load torch."""

import warnings

ONE_ORDER = (
    "A loop over a set has another order in each process. Loop over sorted(...), or give all ranks "
    "one order by starting the job with PYTHONHASHSEED=0 in its environment."
)


class MeshwrightError(Exception):
    """The base of every error that meshwright raises on purpose."""


class InputError(MeshwrightError, ValueError):
    """The caller's input is wrong. The message names the cause and the remedy.

    Inside a job it is raised on every rank, so no rank is left waiting for another.
    """


class MeshError(InputError):
    """A mesh is malformed, or does not fit the job."""


class BatchError(InputError):
    """A batch cannot be trained on, or the ranks disagree about it."""


class CaptureError(InputError):
    """The model or the loss cannot be recorded as one graph."""


class ShardingError(InputError):
    """A placement or a plan cannot be carried out."""


class CheckpointError(InputError):
    """A checkpoint cannot be written, is damaged, or is of another run."""


class UnloadableCheckpointError(CheckpointError):
    """A checkpoint cannot be loaded, and the message ends with the subclass's `remedy`.

    That remedy is for a script. The command shows `cause` with a remedy of its own.
    """

    remedy = ""

    @property
    def cause(self) -> str:
        return str(self).removesuffix(f" {self.remedy}")


class DamagedCheckpointError(UnloadableCheckpointError):
    """A file of a checkpoint is missing, cut short or changed."""

    remedy = "Load an earlier one."


class WeightsOnlyCheckpointError(UnloadableCheckpointError):
    """A run with an optimizer cannot go on from a checkpoint that has no optimizer state."""

    remedy = "Load it into a run with no optimizer, and start from that run's export."


class OmittedWeightsError(UnloadableCheckpointError):
    """A checkpoint omits frozen weights, and the run does not have them from anywhere else."""

    remedy = "Start from what `meshwright export` makes of it."


class OtherModelError(UnloadableCheckpointError):
    """A checkpoint has other tensors than the run's model."""

    remedy = "Build the model as it was built then."


class NotFiniteError(CheckpointError):
    """A checkpoint is not written, because a weight or its optimizer state is not finite."""


class ShardLoadError(CheckpointError):
    """Starting weights cannot go straight into shards, though the whole model may load them."""


class UnsupportedError(InputError):
    """An option that this version does not carry out."""


class DeadlockError(MeshwrightError, RuntimeError):
    """The ranks would wait for each other for ever."""


class DriftError(MeshwrightError, RuntimeError):
    """Replicas of a weight, or of its optimizer state, differ. It is raised on every rank."""


class MeshwrightWarning(UserWarning):
    """The run is right, but slower or larger than the caller may expect."""


class CannotFitError(MeshwrightWarning, InputError):
    """The run cannot fit this machine's memory. `distribute` warns of it, and `train` raises it."""


def warn(message: str) -> None:
    """Issue a `MeshwrightWarning`. Python shows each text once."""
    warnings.warn(message, MeshwrightWarning, stacklevel=2)
