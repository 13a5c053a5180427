"""`meshwright prepare`."""

from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.display import WarningLines, progress_bar
from meshwright.data.text import find_files
from meshwright.errors import InputError
from meshwright.train.events import reporting_warnings


def prepare(
    out: Annotated[Path, typer.Option(metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")],
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH...", help="Text, JSON Lines or folders, plain or in gzip."),
    ] = None,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="The same as a PATH.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help='A hub name, a folder, or "bytes".')
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="Take the tokenizer of this model.")
    ] = None,
    text_key: Annotated[
        str, typer.Option(metavar="KEY", help="The key of JSON Lines that holds the text.")
    ] = "text",
    append_eos: Annotated[
        bool, typer.Option(help="End each document with the end-of-text token.")
    ] = True,
) -> None:
    """Tokenize text once, into files that `train` maps into memory."""
    paths = [path.expanduser() for path in (*(inputs or ()), *(data or ()))]
    if not paths:
        raise InputError("there is nothing to prepare. Give the path of some text.")
    prefix = out.expanduser()
    if prefix.is_dir():
        prefix /= "tokens"
    elif prefix.suffix.lower() in (".bin", ".idx"):
        prefix = prefix.with_suffix("")
    with reporting_warnings(WarningLines()):
        files = [file for path in paths for file in find_files(path)]
        from meshwright.train.preparing import prepare_tokens  # This loads torch.

        with progress_bar("tokenizing", sum(file.stat().st_size for file in files)) as advance:
            totals = prepare_tokens(
                files,
                prefix,
                tokenizer=tokenizer,
                model=model,
                text_key=text_key,
                append_end=append_eos,
                progress=advance,
            )
    print(f"{totals.tokens:,} tokens of {totals.documents:,} documents are in {prefix}.bin")
    print(f"train on them with --data {prefix}")
