"""`TrainingArguments` on a mesh: those that are refused, and those that become a `Strategy`.

The stock class carries out all the others itself, as it does on one device.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from accelerate.utils import DistributedType

from meshwright.errors import InputError, UnsupportedError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.strategy import Strategy


def _is_set(value: Any) -> bool:
    return value is not None


def _steps_by_itself(optimizer: Any) -> bool:
    return any(word in optimizer for word in ("lomo", "layerwise", "schedule_free"))


_ZERO = "Leave it out, and give Strategy(sharding_stage=3)."
_NO_DDP = "Leave it out: the run does not use DistributedDataParallel."
_COMPILES = "Leave it out: the run compiles with Inductor, unless Strategy(compile=False)."
_REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "deepspeed": (bool, _ZERO),
    "deepspeed_plugin": (_is_set, _ZERO),
    "fsdp": (bool, _ZERO),
    "parallelism_config": (_is_set, "Leave it out, and give the sizes to init_mesh."),
    "ddp_bucket_cap_mb": (_is_set, _NO_DDP),
    "ddp_broadcast_buffers": (_is_set, _NO_DDP),
    "ddp_static_graph": (bool, _NO_DDP),
    "torch_compile_backend": (lambda name: name not in (None, "inductor"), _COMPILES),
    "torch_compile_mode": (lambda name: name not in (None, "default"), _COMPILES),
    "use_liger_kernel": (bool, "Leave it out: its kernels cannot be split over a mesh."),
    "optim": (_steps_by_itself, "Give an optimizer that updates only in `step`."),
    "auto_find_batch_size": (bool, "Leave it out, and give Strategy(micro_batches=...)."),
    "activation_offloading": (bool, "Leave it out, and give Strategy(offload_activations=True)."),
    "bf16_full_eval": (bool, "Give bf16=True, which evaluation follows too."),
    "fp16_full_eval": (bool, "Give fp16=True, which evaluation follows too."),
    "predict_with_generate": (bool, "Generate inside `with trainer.run.gathered() as model:`."),
    "debug": (bool, "Leave it out, and look for the cause with meshwright.verify."),
    "dataloader_in_order": (lambda on: on is False, "Leave it out: all ranks need one order."),
    "save_on_each_node": (bool, "Leave it out, and give an output_dir that all hosts share."),
    "enable_jit_checkpoint": (bool, "Leave it out, and give save_steps."),
}


def refuse_arguments(args: Any) -> None:
    for name, (is_refused, remedy) in _REFUSED.items():
        if is_refused(value := getattr(args, name, None)):
            shown = getattr(value, "value", value)
            raise UnsupportedError(f"{name}={shown!r} is not carried out on a mesh. {remedy}")
    if args.accelerator_config.dispatch_batches:
        raise UnsupportedError(
            "dispatch_batches=True is not carried out on a mesh. Leave it out: each rank reads the "
            "whole batch."
        )


def strategy_for(args: Any, strategy: Strategy | None) -> Strategy:
    """The arguments decide the precision and the clipping, as they do on one device."""
    strategy = Strategy() if strategy is None else strategy
    if not isinstance(strategy, Strategy):
        raise InputError(f"the strategy is {strategy!r}. Give a meshwright.Strategy.")
    if strategy.clip_grad_norm is not None:
        raise InputError(
            "the strategy has clip_grad_norm. Give the argument max_grad_norm instead."
        )
    if args.torch_compile and not strategy.compile:
        raise InputError("torch_compile is set, and the strategy has compile=False. Give just one.")
    asked: Any = "fp32" if args.mixed_precision == "no" else args.mixed_precision
    needed = "bf16" if strategy.precision == "fp8" else strategy.precision
    if needed not in ("fp32", asked):
        raise InputError(
            f'the strategy has precision="{strategy.precision}", and the arguments ask for '
            f"{asked}. Give the argument {needed}=True."
        )
    if needed != asked:
        strategy = replace(strategy, precision=asked, autocast=True)
    return replace(strategy, clip_grad_norm=math.inf)


def as_one_device(args: Any, mesh: ProcessMesh) -> None:
    """Each rank reads whole batches and gets global results, so it must not shard or gather them.

    It keeps its number, by which the stock class decides who logs and who saves.
    """
    if args.device.type != mesh.device.type:
        raise InputError(
            f"the arguments ask for the device {args.device}, and the mesh is on {mesh.device}. "
            "To train on CPUs, hide the GPUs with CUDA_VISIBLE_DEVICES=''."
        )
    job = args.distributed_state
    local = job.local_process_index if job is not None and job.process_index else mesh.rank
    args.distributed_state = SimpleNamespace(
        distributed_type=DistributedType.NO,
        num_processes=1,
        process_index=mesh.rank,
        local_process_index=local,
    )
    vars(args).update(_setup_devices=mesh.device, _n_gpu=min(args.n_gpu, 1))
