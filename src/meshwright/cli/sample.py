"""`meshwright sample` writes text with a language model, or draws images with a diffusion model."""

import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.display import WarningLines
from meshwright.errors import InputError
from meshwright.limits import check_limit
from meshwright.models.dit.source import is_dit
from meshwright.progress import progress_bar
from meshwright.train.config.keys import flag_of
from meshwright.train.events import reporting_warnings
from meshwright.train.run_folder import MODEL_FOLDER, find_checkpoint, is_of_a_run
from meshwright.train.tasks.language import BASE_HELP

_text = partial(typer.Option, rich_help_panel="Language models", show_default=False)
_images = partial(typer.Option, rich_help_panel="Diffusion models", show_default=False)
_CHAT_HELP = (
    "Put the prompt in the chat template. Default: as the run was trained, or if there is one."
)


def sample(
    source: Annotated[
        str, typer.Argument(help="A run's folder, a checkpoint, an export, or a hub name.")
    ],
    prompt: Annotated[str | None, _text(metavar="TEXT", help="What to answer or continue.")] = None,
    system: Annotated[str | None, _text(metavar="TEXT", help="A chat's system message.")] = None,
    image: Annotated[Path | None, _text(metavar="FILE", help="An image to ask about.")] = None,
    chat: Annotated[bool | None, _text(help=_CHAT_HELP)] = None,
    max_new_tokens: Annotated[int | None, _text(min=1, metavar="N", help="Default: 256.")] = None,
    temperature: Annotated[
        float | None, _text(min=0, metavar="X", help="0 is greedy. Default: the model's.")
    ] = None,
    top_p: Annotated[
        float | None, _text(min=0, max=1, metavar="X", help="Default: the model's.")
    ] = None,
    tokenizer: Annotated[
        str | None, _text(metavar="NAME_OR_DIR", help="Default: that of the model.")
    ] = None,
    base_model: Annotated[str | None, _text(metavar="NAME_OR_DIR", help=BASE_HELP)] = None,
    out: Annotated[
        Path | None, _images(metavar="FILE", help="The PNG grid. Default: samples.png.")
    ] = None,
    classes: Annotated[
        str | None, _images(metavar="A,B,...", help="Names or labels. Default: up to 16 classes.")
    ] = None,
    per_class: Annotated[
        int | None, _images(min=1, metavar="N", help="Images of each. Default: 1.")
    ] = None,
    guidance: Annotated[
        float | None, _images(metavar="X", help="1 turns it off. Default: 4.")
    ] = None,
    steps: Annotated[
        int | None, _images(metavar="N", help="Of the scheduler. Default: 25.")
    ] = None,
    scheduler: Annotated[
        str | None, _images(metavar="NAME", help="ddim, the default, or ddpm, dpm-solver, euler...")
    ] = None,
    vae: Annotated[
        str | None, _images(metavar="NAME_OR_DIR", help="Default: that of the training data.")
    ] = None,
    batch_size: Annotated[
        int | None, _images(min=1, metavar="N", help="Images at a time. Default: 64.")
    ] = None,
    npz: Annotated[
        Path | None, _images(metavar="FILE", help="Write the images and labels as arrays too.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N")] = 0,
    ema: Annotated[
        bool | None, typer.Option(help="Use the moving average. Default: if there is one.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="cuda|cpu")] = "auto",
) -> None:
    """Answer or continue a prompt with a language model, or draw images from a trained DiT."""
    of_text = _given(
        prompt=prompt,
        system=system,
        image=image,
        chat=chat,
        tokenizer=tokenizer,
        base_model=base_model,
    )
    of_text |= _given(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p)
    of_images = _given(out=out, classes=classes, per_class=per_class, guidance=guidance, npz=npz)
    of_images |= _given(steps=steps, scheduler=scheduler, vae=vae, batch_size=batch_size)
    check_limit("--per-class", per_class, "images")
    path = Path(os.path.expanduser(source))
    described = find_checkpoint(path)[1] / MODEL_FOLDER if is_of_a_run(path) else path
    with reporting_warnings(WarningLines()):
        if is_dit(described):
            _refuse(of_text, f"language models, and {source} is a DiT")
            _draw(path, seed, ema, device, **of_images)
            return
        if prompt is None:
            unused = "".join(f", without {flag_of(key)}" for key in list(of_images)[:1])
            raise InputError(
                f"{source} holds no trained DiT. For a language model, give --prompt TEXT{unused}."
            )
        _refuse(of_images, f"diffusion models, and {source} is none")
        _write(source, seed, ema, device, **of_text)


def _given(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _refuse(options: Mapping[str, Any], kind: str) -> None:
    for key in options:
        raise InputError(f"{flag_of(key)} is for {kind}. Leave it out.")


def _write(
    source: str,
    seed: int,
    ema: bool | None,
    device: str,
    prompt: str,
    system: str | None = None,
    image: Path | None = None,
    chat: bool | None = None,
    tokenizer: str | None = None,
    base_model: str | None = None,
    **decoding: Any,
) -> None:
    for key in (key for key, value in decoding.items() if not math.isfinite(value)):
        raise InputError(f"{flag_of(key)} is {decoding[key]}. Give a finite number.")
    if decoding.get("temperature") == 0 and "top_p" in decoding:
        raise InputError("--top-p has no effect with --temperature 0. Keep one.")
    from meshwright.train.tools.generation import Decoding, Prompt, TrainedLanguageModel

    trained = TrainedLanguageModel(source, base_model, tokenizer, ema)
    asked, show = Prompt(prompt, system, image, chat), partial(print, end="", flush=True)
    trained.write(asked, Decoding(seed=seed, **decoding), device, show)


def _draw(
    source: Path,
    seed: int,
    ema: bool | None,
    device: str,
    out: Path = Path("samples.png"),
    classes: str = "",
    per_class: int = 1,
    guidance: float | None = None,
    steps: int = 25,
    scheduler: str = "ddim",
    vae: str | None = None,
    batch_size: int = 64,
    npz: Path | None = None,
) -> None:
    from meshwright.models.dit.images import save_grid  # These load torch.
    from meshwright.models.dit.sampling import usual_guidance
    from meshwright.train.tools.sampling import TrainedDiT

    with progress_bar("sampling") as show:
        trained = TrainedDiT(source)
        row = trained.labels([word.strip() for word in classes.split(",") if word.strip()])
        check_limit("the number of classes times --per-class", len(row) * per_class, "images")
        guidance = usual_guidance(trained.config) if guidance is None else guidance
        samples = trained.sample(
            row * per_class,
            ema=ema,
            vae=vae,
            device=device,
            request={"guidance": guidance, "steps": steps, "scheduler": scheduler},
            seed=seed,
            batch_size=batch_size,
            progress=show,
        )
        is_table = per_class > 1 and len(row) > 1
        save_grid(samples.images, out.expanduser(), len(row) if is_table else None)
        if npz is not None:
            samples.save_arrays(npz.expanduser())
    print(f"{len(samples.labels)} images from {samples.weights} are in {out}")
