"""`meshwright sample` draws a grid of images from a trained diffusion model."""

from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.display import WarningLines
from meshwright.limits import check_limit
from meshwright.progress import progress_bar
from meshwright.train.events import reporting_warnings


def sample(
    source: Annotated[
        Path, typer.Argument(help="A run's folder, a checkpoint in it, or an export.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The PNG grid.")] = Path("samples.png"),
    classes: Annotated[
        str, typer.Option(metavar="A,B,...", help="Names or labels. Default: up to 16 classes.")
    ] = "",
    per_class: Annotated[int, typer.Option(min=1, metavar="N", help="Images of each.")] = 1,
    guidance: Annotated[
        float | None, typer.Option(metavar="X", help="1 turns it off. Default: 4.")
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Of the scheduler.")] = 25,
    scheduler: Annotated[
        str, typer.Option(metavar="NAME", help="Such as ddim, ddpm, dpm-solver or euler.")
    ] = "ddim",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N")] = 0,
    ema: Annotated[
        bool | None, typer.Option(help="Use the moving average. Default: if there is one.")
    ] = None,
    vae: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="Default: that of the training data.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Images at a time.")] = 64,
    device: Annotated[str, typer.Option(metavar="cuda|cpu")] = "auto",
    npz: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the images and labels as arrays too.")
    ] = None,
) -> None:
    """Draw images from a trained DiT, with classifier-free guidance."""
    check_limit("--per-class", per_class, "images")
    from meshwright.models.dit.images import save_grid  # These load torch.
    from meshwright.models.dit.sampling import usual_guidance
    from meshwright.train.tools.sampling import TrainedDiT

    with reporting_warnings(WarningLines()), progress_bar("sampling") as show:
        trained = TrainedDiT(source.expanduser())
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
