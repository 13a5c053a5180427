"""What one rank does, from its config to its last step."""

import dataclasses
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.data.samples import Sampler, spread
from meshwright.layout.mesh import format_sizes
from meshwright.models.causal_lm import count_parameters
from meshwright.train import run_folder
from meshwright.train.config import RunConfig
from meshwright.train.evaluation import held_out_loss
from meshwright.train.events import Evaluated, Finished, Report, Resumed, Started, Stepped, Working
from meshwright.train.inputs import quiet_libraries, read_model, read_samples, read_source, to_batch
from meshwright.train.job import Place, RunError
from meshwright.train.metrics import MetricsLog


def train(config: RunConfig, place: Place, report: Report) -> None:
    """Train on the mesh of `config`, whose sizes are resolved. Rank 0 writes the metrics."""
    quiet_libraries()
    mesh = mw.init_mesh(**config.mesh)
    source = read_source(config)
    samples = read_samples(config, source)
    transport, identity = mesh._transport, run_folder.identity(config, source, samples)
    with transport.failing_together():
        run_folder.check_same_run(config.out if mesh.is_main else None, identity)
    model = read_model(config, source, copies=place.local_world_size)
    report(
        Started(
            model=source.name,
            parameters=count_parameters(model),
            fresh=not source.has_weights,
            mesh=format_sizes(config.mesh),
            device=mesh.device.type,
            train_tokens=samples.train.size,
        )
    )
    held_out = spread(samples.held_out, math.ceil(config.eval_tokens / config.seq_len))
    if len(held_out):
        report(Evaluated(0, held_out_loss(model, held_out, place, mesh.device)))

    report(Working("planning and compiling" if config.strategy.compile else "planning"))
    sampler = Sampler(samples.train, config.batch_size, config.seed)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, weight_decay=config.weight_decay)
    # An infinite limit has the gradient norm measured, and clips nothing.
    limit = config.strategy.clip_grad_norm or math.inf
    run = mw.distribute(
        model,
        optimizer,
        to_batch(sampler.batch(1)),
        mesh,
        strategy=dataclasses.replace(config.strategy, clip_grad_norm=limit),
        mode=config.mode,
    )
    with ExitStack() as stack:
        with transport.failing_together():
            log = stack.enter_context(closing(MetricsLog(config.out))) if mesh.is_main else None
            if log is not None and config.save_every:
                run_folder.describe(log.path.parent, config, source, identity)
        folder = transport.share(log.path.parent if log else Path())[0]
        done = run_folder.resume(run, folder, transport)
        if done:
            report(Resumed(done))
        if log is not None:
            log.keep_steps(done)
        for stepped in _steps(run, optimizer, sampler, range(done + 1, config.steps + 1)):
            done = stepped.step
            due = config.save_every and (done % config.save_every == 0 or done == config.steps)
            if log is not None:
                log.write(stepped, durably=bool(due))
            report(stepped)
            if due:
                run_folder.save(run, folder, done, config.keep_checkpoints, mesh.is_main)

    if len(held_out):
        with run.gathered() as whole:
            report(Evaluated(done, held_out_loss(whole, held_out, place, mesh.device)))
    if log is not None:
        report(Finished(log.path, saved=bool(config.save_every)))
    # Only a run that ended well is closed in order: after an error, that could block.
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _steps(
    run: mw.DistModel, optimizer: torch.optim.Optimizer, sampler: Sampler, steps: range
) -> Iterator[Stepped]:
    for step in steps:
        began = time.perf_counter()
        rows = sampler.batch(step)
        lr = optimizer.param_groups[0]["lr"]
        updates = run.steps
        loss = float(run(to_batch(rows)))
        # An overflow in fp16 is routine: the update is skipped, and the loss scale comes down.
        skipped = run.steps == updates
        assert run.grad_norm is not None
        grad_norm = 0.0 if skipped else float(run.grad_norm)
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise RunError(
                f"the run diverged at step {step}: the loss is {loss:.4g} and the gradient norm "
                f"is {grad_norm:.4g}. Try a lower --lr, or --clip-grad-norm 1."
            )
        seconds = time.perf_counter() - began
        yield Stepped(step, loss, grad_norm, lr, seconds, rows.size / seconds, skipped)
