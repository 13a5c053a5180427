"""How a config divides its data into parts: training, validation and test."""

import math
import warnings

from meshwright.data.corpus import TEST, TRAIN, VALIDATION
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.train.config.run_config import RunConfig

Shares = tuple[float, float, float]


def shares(config: RunConfig, default: Shares) -> Shares:
    found = config.split or default
    if config.held_out is not None:
        found = (1 - config.held_out, config.held_out, 0)
    if config.do_train and not found[TRAIN]:
        raise InputError("the split leaves nothing to train on. Give its first part a share.")
    return found


def evaluated_samples(
    config: RunConfig, shares: Shares, sample_tokens: int, usual: int
) -> dict[int, int]:
    """For each part that is evaluated, how many of its samples. 0 stands for all.

    `usual` is the number of tokens where the config gives none.
    """
    rows, counts = config.eval_batch_size or config.batch_size, {}
    if config.do_eval or (config.do_eval is None and shares[VALIDATION]):
        tokens = usual if config.eval_tokens is None else config.eval_tokens
        counts[VALIDATION] = rows * (config.eval_batches or 0) or math.ceil(tokens / sample_tokens)
    if config.test_batches:
        counts[TEST] = rows * config.test_batches
    return counts


def explain_empty(config: RunConfig, part: int) -> None:
    name, key = ("validation", "do_eval") if part == VALIDATION else ("test", "do_predict")
    fact = f"the split leaves no sample in the {name} part of {config.data or 'the data'}"
    if not config.do_train:
        raise InputError(f"{fact}. Give the --data to evaluate, or a larger share to that part.")
    if config.do_eval or part == TEST:
        raise InputError(f"{fact}. Give that part a larger share, or set {key} to false.")
    warnings.warn(f"{fact}, so nothing is evaluated.", MeshwrightWarning, stacklevel=1)
