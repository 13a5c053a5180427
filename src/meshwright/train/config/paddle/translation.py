"""PaddleNLP's keys as ours."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.models.sizes import find_size
from meshwright.train.config.paddle.keys import PaddleKeys

Values = dict[str, Any]

RENAMED = {
    "model_name_or_path": "model",
    "continue_training": "pretrained",
    "input_dir": "data",
    "max_seq_length": "seq_len",
    "max_steps": "steps",
    "learning_rate": "lr",
    "min_learning_rate": "min_lr",
    "lr_scheduler_type": "lr_schedule",
    "output_dir": "out",
    "overwrite_output_dir": "overwrite",
    "logging_steps": "log_every",
    "save_steps": "save_every",
    "per_device_eval_batch_size": "rank_eval_batch_size",
    "config_file": "model",
    "feature_path": "data",
    "vae_name_or_path": "vae",
    "num_inference_steps": "preview_steps",
    "logging_dir": "tensorboard_dir",
}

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

# A rule's arguments are the keys that it reads.


def _batch(per_device_train_batch_size: int, gradient_accumulation_steps: int) -> Values:
    return {"rank_batch_size": per_device_train_batch_size * gradient_accumulation_steps}


def _accumulation(gradient_accumulation_steps: int) -> Values:
    return {"micro_batches": gradient_accumulation_steps}


def _clipping(max_grad_norm: float) -> Values:
    return {"clip_grad_norm": max_grad_norm if max_grad_norm > 0 else None}


def _precision(bf16: bool, fp16: bool) -> Values:
    if bf16 and fp16:
        raise InputError("bf16 and fp16 are both true. Keep one.")
    return {"precision": "bf16" if bf16 else "fp16" if fp16 else "fp32"}


def _mesh(
    tensor_parallel_degree: int,
    pipeline_parallel_degree: int,
    sep_parallel_degree: int,
    context_parallel_degree: int,
) -> Values:
    cp = max(sep_parallel_degree, 1) * max(context_parallel_degree, 1)
    sizes = {"pp": pipeline_parallel_degree, "cp": cp, "tp": tensor_parallel_degree}
    return {"mesh": {"dp": -1, **{axis: size for axis, size in sizes.items() if size > 1}}}


MESH_KEYS = tuple(inspect.signature(_mesh).parameters)


def _sharding(sharding: tuple[str, ...], sharding_parallel_degree: int) -> Values:
    stages = {int(word[-1]) for word in sharding if word != "offload"}
    if len(stages) > 1:
        raise InputError(f'sharding is "{" ".join(sharding)}". Keep one stage.')
    return {"sharding_stage": stages.pop() if stages and sharding_parallel_degree != 1 else 0}


def _mode(to_static: bool) -> Values:
    return {"mode": "static" if to_static else "dynamic"}


def _recompute(recompute: bool, recompute_granularity: str) -> Values:
    kind = "full" if recompute_granularity == "full" else "selective"
    return {"recompute": kind if recompute else "none"}


def _start(resume_from_checkpoint: str | None) -> Values:
    return {"resume_from": resume_from_checkpoint or None}


def _test(do_predict: bool) -> Values:
    return {"test_batches": 100 if do_predict else 0}


def _kept(save_total_limit: int) -> Values:
    return {"keep_checkpoints": max(save_total_limit, 0)}


def _saved(ignore_save_lr_and_optim: bool) -> Values:
    return {"save_optimizer": not ignore_save_lr_and_optim}


def _loaded(ignore_load_lr_and_optim: bool) -> Values:
    return {"load_optimizer": not ignore_load_lr_and_optim}


def _bar(disable_tqdm: bool) -> Values:
    return {"progress_bar": not disable_tqdm}


def _previews(image_logging_steps: int) -> Values:
    return {"preview_every": image_logging_steps if image_logging_steps > 0 else None}


_RULES: tuple[Callable[..., Values], ...] = (
    *(_batch, _accumulation, _clipping, _precision, _mesh, _sharding, _mode),
    *(_recompute, _start, _test, _kept, _saved, _loaded, _bar, _previews),
)


def translate(keys: PaddleKeys, changed: Collection[str]) -> Iterator[tuple[str, Any, str]]:
    """Our keys that follow from the `changed` ones, each with its value and a key it came from."""
    for theirs, ours in RENAMED.items():
        if theirs in changed and getattr(keys, theirs) is not None:
            yield ours, getattr(keys, theirs), theirs
    for rule in _RULES:
        read = list(inspect.signature(rule).parameters)
        if any(key in changed for key in read):
            for ours, value in rule(*(getattr(keys, key) for key in read)).items():
                yield ours, value, read[0]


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
    mode = keys.pipeline_schedule_mode
    if "schedule" not in ours:
        found["schedule"] = _SCHEDULES.get(mode, "1f1b")
        if ours.get("mode") == "dynamic" and mode.startswith("zb"):
            found["schedule"] = "interleaved" if mode == "zbvpp" else "1f1b"
        if mode.endswith("vpp"):
            found["virtual_stages"] = max(keys.virtual_pp_degree, 1)
    return found


def _functions(operators: tuple[str, ...]) -> tuple[str, ...]:
    names = (_OPERATORS.get(name, (name.removeprefix("elementwise_"),)) for name in operators)
    return tuple(dict.fromkeys(name for group in names for name in group))
