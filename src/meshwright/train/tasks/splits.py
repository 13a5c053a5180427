"""The training, validation and test splits of a task's data, as the config asks for them."""

import math

from meshwright.data.corpus import TEST, TRAIN, VALIDATION
from meshwright.errors import InputError, warn
from meshwright.train.config.run_config import RunConfig

Proportions = tuple[float, float, float]


def proportions(config: RunConfig, default: Proportions) -> Proportions:
    found = config.data.split or default
    if config.data.held_out is not None:
        found = (1 - config.data.held_out, config.data.held_out, 0)
    if config.training.do_train and not found[TRAIN]:
        raise InputError("the split leaves nothing to train on. Give its first part a share.")
    return found


def evaluated_samples(
    config: RunConfig, proportions: Proportions, sample_tokens: int, usual: int
) -> dict[int, int]:
    """For each part that is evaluated, how many of its samples. 0 stands for all.

    `usual` is the number of tokens where the config gives none.
    """
    keys, rows, counts = config.evaluation, config.eval_batch_size, {}
    if keys.do_eval or (keys.do_eval is None and proportions[VALIDATION]):
        tokens = usual if keys.eval_tokens is None else keys.eval_tokens
        counts[VALIDATION] = rows * (keys.eval_batches or 0) or math.ceil(tokens / sample_tokens)
    if keys.test_batches:
        counts[TEST] = rows * keys.test_batches
    return counts


def explain_empty(config: RunConfig, part: int) -> None:
    """Raise if a split with no samples was asked for, and otherwise warn of it."""
    name, key = ("validation", "do_eval") if part == VALIDATION else ("test", "do_predict")
    fact = f"the split leaves no sample in the {name} part of {config.data.path or 'the data'}"
    if not config.training.do_train:
        raise InputError(f"{fact}. Give the --data to evaluate, or a larger share to that part.")
    if config.evaluation.do_eval or part == TEST:
        raise InputError(f"{fact}. Give that part a larger share, or set {key} to false.")
    warn(f"{fact}, so nothing is evaluated.")
