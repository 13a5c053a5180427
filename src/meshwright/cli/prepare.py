"""`meshwright prepare` tokenizes text or encodes images, ahead of training."""

import itertools
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from meshwright.cli.display import WarningLines
from meshwright.cli.options import parse_names
from meshwright.data.text.documents import TextFiles
from meshwright.data.text.folders import find_files
from meshwright.data.text.formats import FORMAT_HELP, KINDS_OF_FILE, TextFormat, named_format
from meshwright.errors import InputError
from meshwright.limits import check_limit
from meshwright.models.dit.source import is_dit
from meshwright.progress import progress_bar
from meshwright.train.events import reporting_warnings

_FORMATS = get_args(TextFormat)
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def prepare(
    out: Annotated[
        Path,
        typer.Option(metavar="PATH", help="Write PATH.bin and PATH.idx, or this feature folder."),
    ],
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...",
            help=f"Files ({KINDS_OF_FILE}) or folders of them. Or a folder that has a "
            "folder of images for each class.",
        ),
    ] = None,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="The same as a PATH.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_DIR", help="Take its tokenizer, or a DiT's image size."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help='A hub name, a folder, or "bytes".')
    ] = None,
    text_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Or the column, of the text. Default: text.")
    ] = None,
    data_format: Annotated[str | None, typer.Option(metavar="NAME", help=FORMAT_HELP)] = None,
    append_eos: Annotated[
        bool | None, typer.Option(help="End each document with the end-of-text token. Default: on.")
    ] = None,
    vae: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_DIR", help="Encode the images. Default: keep the pixels."),
    ] = None,
    resolution: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The side that images are resized to.")
    ] = None,
    channels: Annotated[int | None, typer.Option(metavar="3|1", help="RGB or grey.")] = None,
) -> None:
    """Tokenize text or encode images once, into the files that `train` reads."""
    paths = [path.expanduser() for path in (*(inputs or ()), *(data or ()))]
    if not paths:
        raise InputError("there is nothing to prepare. Give the path of some text, or of images.")
    of_text = {"--tokenizer": tokenizer, "--text-key": text_key, "--append-eos": append_eos}
    of_text["--data-format"] = data_format
    check_limit("--resolution", resolution, "pixels")
    text_flags = [flag for flag, value in of_text.items() if value is not None]
    are_images = is_dit(model) if model else not text_flags and _holds_images(paths[0])
    with reporting_warnings(WarningLines()):
        if not (are_images or (vae, resolution, channels) != (None, None, None)):
            kind: Any = data_format and parse_names(data_format, "format", _FORMATS)[0]
            files = [file for path in paths for file in find_files(path, bool(kind))]
            text = TextFiles(list(dict.fromkeys(files)), text_key or "text", kind or None)
            _text(text, out.expanduser(), model, tokenizer, append_eos is not False)
        elif text_flags:
            raise InputError(f"{text_flags[0]} is for text, and these are images. Leave it out.")
        elif len(paths) > 1:
            raise InputError("images are prepared from one folder. Give the one with all classes.")
        else:
            options = {"vae": vae, "resolution": resolution, "channels": channels}
            _images(paths[0], out.expanduser(), model=model, **options)


def _holds_images(folder: Path) -> bool:
    """A dataset of text may have a picture for its card."""
    some = list(itertools.islice(folder.rglob("[!.]*.*"), 100))
    pictures = sum(path.suffix.lower() in _PICTURES for path in some)
    return pictures > sum(named_format(path) is not None for path in some)


def _images(folder: Path, out: Path, **options: Any) -> None:
    from meshwright.train.tools.prepare import prepare_images  # This loads torch.

    with progress_bar("reading images") as show:
        made = prepare_images(folder, out, progress=show, **options)
    channels, side, _ = made.shape
    print(f"{made.count:,} images of {len(made.classes):,} classes are in {out}, as {made.space}s")
    print(
        f"train on them with --data {out} --set sample_size={side} --set in_channels={channels} "
        f"--set num_classes={len(made.classes)}"
    )


def _text(
    text: TextFiles, prefix: Path, model: str | None, tokenizer: str | None, append_end: bool
) -> None:
    if prefix.is_dir():
        prefix /= "tokens"
    elif prefix.suffix.lower() in (".bin", ".idx"):
        prefix = prefix.with_suffix("")
    if not (tokenizer or model):
        raise InputError("no tokenizer is given. Add --tokenizer NAME_OR_DIR, or --model.")
    text.pieces()  # A wrong file is refused at once.
    from meshwright.train.tools.prepare import prepare_tokens  # This loads torch.

    totals = prepare_tokens(
        text, prefix, tokenizer=tokenizer, model=model or "", append_end=append_end
    )
    print(f"{totals.tokens:,} tokens of {totals.documents:,} documents are in {prefix}.bin")
    print(f"train on them with --data {prefix}")
