"""Text into a `.bin`/`.idx` pair."""

from collections.abc import Sequence
from pathlib import Path

from meshwright.data.lines import Progress
from meshwright.data.text import read_pieces
from meshwright.data.token_writer import Totals, write_token_file
from meshwright.data.tokens import encode_pieces
from meshwright.errors import InputError
from meshwright.models.source import find_model
from meshwright.models.tokenizer import load_tokenizer, named_tokenizer
from meshwright.train.workload import quiet_libraries


def prepare_tokens(
    files: Sequence[Path],
    prefix: Path,
    *,
    tokenizer: str | None,
    model: str | None,
    text_key: str,
    append_end: bool,
    progress: Progress,
) -> Totals:
    """With no `tokenizer`, that of the `model`."""
    quiet_libraries()
    if tokenizer is not None:
        found = named_tokenizer(tokenizer)
    elif model is not None:
        found = load_tokenizer(find_model(model), None)
    else:
        raise InputError("no tokenizer is given. Add --tokenizer NAME_OR_DIR, or --model.")
    if append_end and found.end_of_text is None:
        raise InputError("the tokenizer has no end-of-text token. Give --no-append-eos.")
    sequences = encode_pieces(read_pieces(files, text_key, progress), found, append_end)
    return write_token_file(prefix, sequences, found.size)
