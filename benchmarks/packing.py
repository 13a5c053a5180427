"""Packs sequences for every architecture of the scoreboard, and compares with each one run alone.

    python benchmarks/packing.py [ARCHITECTURE ...]

It lists the architectures by what the trainer's own trial decides for them. Any that it would pack
must have the loss and the gradients of the sequences alone. One that has not is a leak, and makes
the exit status 1.
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.packing import TOLERANCE, error_of, model_of, trial_of

LEAKS, MOST_WEIGHTS = "LEAKS", 50_000_000
KINDS = {
    False: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    True: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def outcome(architecture, sees):
    """What becomes of it, and the error of the batch that the trainer would make."""
    try:
        with torch.device("meta"):
            size = sum(weight.numel() for weight in model_of(architecture, sees).parameters())
        if size > MOST_WEIGHTS:
            return "does not shrink", 0
        padded = error_of(model := model_of(architecture, sees), packed=False)
    except Exception:
        return "does not train on text when shrunk", 0
    trial = trial_of(model, sees)
    if not trial.obstacle:
        error = error_of(model, packed=True)
        return "packed" if error < TOLERANCE else LEAKS, error
    inexact = ", and its padded batch differs from its sequences" * (not padded < TOLERANCE)
    told = ", with a warning" * (not trial.pads_exactly)
    return f"padded: {trial.obstacle.partition(' (')[0]}{inexact}{told}", 0


def main(*only):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    groups, worst = defaultdict(list), 0
    for sees, names in KINDS.items():
        for name in (name for name in names if name in only or not only):
            group, error = outcome(name, sees)
            groups["image-text-to-text" if sees else "causal", group].append(name)
            worst = max(worst, error)
            print(name, group, f"{error:.1e}", file=sys.stderr, flush=True)
    for (kind, group), names in sorted(groups.items()):
        print(f"{kind}, {group} ({len(names)}): {', '.join(names)}\n")
    print(f"The largest relative error of a packed loss or gradient is {worst:.1e}.")
    sys.exit(any(group == LEAKS for _, group in groups))


if __name__ == "__main__":
    main(*sys.argv[1:])
