"""The translation of PaddleNLP's keys into ours, such as `to_static` into `mode`."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.models.sizes import find_size
from meshwright.train.config.keys import marks_of
from meshwright.train.config.paddle.keys import Becomes, PaddleKeys

Values = dict[str, Any]

_SCHEDULES = {
    "fthenb": "gpipe",
    "vpp": "interleaved",
    "zbh1": "zero_bubble",
    "zbvpp": "zero_bubble",
}
_OPERATORS = {
    "reduce_sum": ("sum",),
    "reduce_mean": ("mean",),
    "c_softmax_with_cross_entropy": ("cross_entropy",),
    "softmax_with_cross_entropy": ("cross_entropy",),
    "lookup_table": ("embedding",),
    "lookup_table_v2": ("embedding",),
    "c_embedding": ("embedding",),
    "matmul_v2": ("linear", "matmul", "mm", "bmm", "addmm"),
    "flash_attn": ("scaled_dot_product_attention",),
    "fused_rms_norm": ("rms_norm",),
}
"""Any other name is taken for that of a torch function, and is checked as one."""


def _precision(bf16: bool, fp16: bool) -> str:
    if bf16 and fp16:
        raise InputError("bf16 and fp16 are both true. Keep one.")
    return "bf16" if bf16 else "fp16" if fp16 else "fp32"


def _mesh(
    tensor_parallel_degree: int,
    pipeline_parallel_degree: int,
    sep_parallel_degree: int,
    context_parallel_degree: int,
) -> Values:
    cp = max(sep_parallel_degree, 1) * max(context_parallel_degree, 1)
    sizes = {"pp": pipeline_parallel_degree, "cp": cp, "tp": tensor_parallel_degree}
    return {"dp": -1, **{axis: size for axis, size in sizes.items() if size > 1}}


MESH_KEYS = tuple(inspect.signature(_mesh).parameters)


def _sharding(sharding: tuple[str, ...], sharding_parallel_degree: int) -> int:
    stages = {int(word[-1]) for word in sharding if word != "offload"}
    if len(stages) > 1:
        raise InputError(f'sharding is "{" ".join(sharding)}". Keep one stage.')
    return stages.pop() if stages and sharding_parallel_degree != 1 else 0


def _recompute(recompute: bool, recompute_granularity: str) -> str:
    return "none" if not recompute else "full" if recompute_granularity == "full" else "selective"


_RULES: dict[str, Callable[..., Any]] = {
    "rank_batch_size": lambda per_device_train_batch_size, gradient_accumulation_steps: (
        per_device_train_batch_size * gradient_accumulation_steps
    ),
    "micro_batches": lambda gradient_accumulation_steps: gradient_accumulation_steps,
    "clip_grad_norm": lambda max_grad_norm: max_grad_norm if max_grad_norm > 0 else None,
    "precision": _precision,
    "mesh": _mesh,
    "sharding_stage": _sharding,
    "mode": lambda to_static: "static" if to_static else "dynamic",
    "recompute": _recompute,
    "resume_from": lambda resume_from_checkpoint: resume_from_checkpoint or None,
    "test_batches": lambda do_predict: 100 if do_predict else 0,
    "keep_checkpoints": lambda save_total_limit: max(save_total_limit, 0),
    "save_optimizer": lambda ignore_save_lr_and_optim: not ignore_save_lr_and_optim,
    "load_optimizer": lambda ignore_load_lr_and_optim: not ignore_load_lr_and_optim,
    "progress_bar": lambda disable_tqdm: not disable_tqdm,
    "preview_every": lambda image_logging_steps: max(image_logging_steps, 0) or None,
}
"""For a key of ours, the function that gives its value. Its parameters name the keys it reads."""


def translate(keys: PaddleKeys, changed: Collection[str]) -> Iterator[tuple[str, Any, str]]:
    """Yield each key of ours that the `changed` ones decide, its value, and a key it came from."""
    for theirs, field in PaddleKeys.model_fields.items():
        if theirs in changed and (value := getattr(keys, theirs)) is not None:
            yield from ((mark.key, value, theirs) for mark in marks_of(field, Becomes))
    for ours, rule in _RULES.items():
        read = list(inspect.signature(rule).parameters)
        if any(key in changed for key in read):
            yield ours, rule(*(getattr(keys, key) for key in read)), read[0]


def refinements(keys: PaddleKeys, given: Collection[str], ours: Mapping[str, Any]) -> Values:
    """Defaults for our keys that depend on others, however those have been set."""
    found: Values = {}
    tokenizer = keys.tokenizer_name_or_path
    if tokenizer not in (None, keys.model_name_or_path) and not find_size(str(tokenizer)):
        found["tokenizer"] = tokenizer
    if "eval_steps" in given:
        found["eval_every"] = keys.eval_steps or keys.logging_steps
    if ours.get("precision", "fp32") != "fp32":
        found["autocast"] = keys.fp16_opt_level == "o1" and "fp16_opt_level" in given
        found["high_precision_ops"] = _functions(keys.amp_custom_black_list)
        found["low_precision_ops"] = _functions(keys.amp_custom_white_list)
    if ours.get("precision") == "fp16" and "scale_loss" in given:
        found["loss_scale"] = keys.scale_loss
    if str(ours.get("sharding_stage", 0)) != "0" and keys.sharding_parallel_degree > 1:
        found["sharding_degree"] = keys.sharding_parallel_degree
    if keys.offload_optim or keys.tensorwise_offload_optimizer or "offload" in keys.sharding:
        found["offload_optimizer"] = True
    if keys.offload_recompute_inputs and keys.recompute and ours.get("mode") != "dynamic":
        found["offload_activations"] = True
    mode = keys.pipeline_schedule_mode
    if "schedule" not in ours and "pipeline_schedule_mode" in given:
        found["schedule"] = _SCHEDULES.get(mode, "1f1b")
        if mode.endswith("vpp"):
            found["virtual_stages"] = max(keys.virtual_pp_degree, 1)
    return found


def _functions(operators: tuple[str, ...]) -> tuple[str, ...]:
    names = (_OPERATORS.get(name, (name.removeprefix("elementwise_"),)) for name in operators)
    return tuple(dict.fromkeys(name for group in names for name in group))
