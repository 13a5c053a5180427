"""Finds out whether a model keeps apart the sequences that are packed into one row.

transformers reads the boundaries from `position_ids`, and masks attention by them. But a
convolution, a recurrence or linear attention carries its state across a boundary, and some position
schemes count from the start of the row. No list of such models stays right, so we try it: a narrow
copy with random weights runs a few sequences packed, padded and alone. In float64 those agree
almost to the bit, unless something leaks.

Some effects begin only at a length, such as a window or a chunk of attention. The copy's config has
such lengths shrunk, so that the short trial passes each one that the real rows would pass.
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from meshwright.models.narrowing import VOCABULARY, narrow_sizes

_ROWS = ((24, 5, 20, 9), (3, 11, 2))
_ROW, _WITHIN_A_SEQUENCE, _WITHIN_A_ROW = 64, 8, 32
_SHORTEST_LENGTH = 32
_LENGTH = re.compile("window|chunk|max_.*pos|n_pos|seq|context|ctx|length|topk|floor|span|mem_len")
_TOLERANCE, _MOST_WEIGHTS = 1e-5, 200_000_000


class Isolation(NamedTuple):
    """What the trial has shown.

    Attributes:
        obstacle: Why sequences must not be packed, or else empty.
        pads_exactly: Whether a sequence in a padded batch has the outputs that it has alone.
        is_random: Whether a training step draws random numbers, as dropout does.
    """

    obstacle: str = ""
    pads_exactly: bool = True
    is_random: bool = False


def isolation_of(auto: Any, config: PreTrainedConfig, longest: int, row: int) -> Isolation:
    """For the model that the class `auto` builds, sequences of up to `longest` tokens, and rows of
    up to `row`. It leaves the random generators as they were.
    """
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        try:
            return _trial(_narrow_model(auto, config, longest, row))
        except Exception as error:  # A model's own code, with sizes that it may not have foreseen.
            cause = str(error).strip().partition("\n")[0][:120].rstrip(".") or type(error).__name__
            return Isolation(
                f"a narrow copy of the model, on which packing is tried, fails ({cause})"
            )


def _trial(model: nn.Module) -> Isolation:
    def run(**inputs: Tensor) -> Any:
        return model(**inputs, use_cache=False)

    rows = [[torch.randint(3, VOCABULARY, (length,)) for length in row] for row in _ROWS]
    sequences = [sequence for row in rows for sequence in row]
    first, second = (run(input_ids=sequences[0][None]) for _ in range(2))
    is_random = not torch.equal(first.logits, second.logits)
    model.train(not is_random)
    alone = [run(input_ids=sequence[None]).logits[0] for sequence in sequences]

    mask = _padded([torch.ones_like(sequence) for sequence in sequences], len(sequences[0]))
    padded = run(input_ids=_padded(sequences, mask.shape[1]), attention_mask=mask).logits
    found = Isolation("", _agree(padded[mask.bool()], torch.cat(alone)), is_random)
    if getattr(first, "aux_loss", None) is not None:
        return found._replace(obstacle="the balance loss of the experts would count the padding")

    positions = [torch.cat([torch.arange(length) for length in row]) for row in _ROWS]
    ids = _padded(list(map(torch.cat, rows)), _ROW)
    try:
        packed = run(input_ids=ids, position_ids=_padded(positions, _ROW)).logits
    except Exception:
        return found._replace(obstacle="the model does not take position_ids of packed sequences")
    real = torch.cat([logits[: sum(row)] for logits, row in zip(packed, _ROWS)])
    if _agree(real, torch.cat(alone)):
        return found
    return found._replace(obstacle="in this model, a sequence affects the next one in its row")


def _padded(rows: Sequence[Tensor], length: int) -> Tensor:
    return torch.stack([F.pad(row, (0, length - len(row))) for row in rows])


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """Some models give minus infinity for tokens that they never say."""
    is_real = wanted.abs() < 1e30
    spread = wanted[is_real].std()
    return bool((found - wanted)[is_real].abs().max() <= _TOLERANCE * spread and spread > 0)


def _narrow_model(auto: Any, config: PreTrainedConfig, longest: int, row: int) -> nn.Module:
    narrow = type(config).from_dict(_narrowed(config.to_dict(), longest, row))
    options = {"dtype": torch.float64, "trust_remote_code": False}
    with torch.device("meta"):
        blank = auto.from_config(narrow, **options)
    if sum(weight.numel() for weight in blank.parameters()) > _MOST_WEIGHTS:
        raise ValueError("its config names its sizes in a way of its own")
    model = auto.from_config(narrow, **options).double()
    if hasattr(model, "set_experts_implementation"):  # The grouped product has no float64.
        model.set_experts_implementation("eager")
    for weight in model.parameters():  # A gate that begins at 0 would hide what is behind it.
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model.train()


def _narrowed(values: Mapping[Any, Any], longest: int, row: int) -> dict[str, Any]:
    found = dict(values)
    for key, value in values.items():
        if isinstance(value, Mapping):
            found[key] = _narrowed(value, longest, row)
        elif type(value) is int and value >= _SHORTEST_LENGTH and _LENGTH.search(str(key)):
            reached = _WITHIN_A_SEQUENCE if value < longest else _WITHIN_A_ROW
            found[key] = reached if value < row else max(value, _ROW)
    return found | narrow_sizes(values)
