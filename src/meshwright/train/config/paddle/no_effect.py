"""The keys and tokens of a PaddleNLP config that do nothing here, each with the reason."""

import difflib
from collections.abc import Iterator

from meshwright.errors import InputError
from meshwright.models.sizes import find_size
from meshwright.train.config.keys import marks_of
from meshwright.train.config.paddle.keys import PADDLE, TRAFFIC, Ignored, PaddleKeys
from meshwright.train.config.run_config import RunConfig

_TRAFFIC, _PADDLE = TRAFFIC.reason, PADDLE.reason
_PLANNER = "the planner chooses the layout"
_GLOBAL_LOSS = "the loss is always the mean over the whole global batch"

_AVERAGE = "enable_allreduce_avg_in_gradinent_scale"
_TOKENS = {
    "data_parallel_config": {_AVERAGE: _GLOBAL_LOSS, "gradient_sync_after_accumulate": _TRAFFIC},
    "sequence_parallel_config": {_AVERAGE: _GLOBAL_LOSS},
    "sharding_parallel_config": dict.fromkeys(
        (
            *("enable_overlap", "enable_stage1_overlap", "enable_stage2_overlap"),
            *("enable_tensor_fusion", "enable_stage1_tensor_fusion", "enable_release_grads"),
        ),
        _TRAFFIC,
    ),
    "tensor_parallel_config": {
        "enable_mp_async_allreduce": _TRAFFIC,
        "replace_with_parallel_cross_entropy": _PLANNER,
        "replace_with_c_embedding": _PLANNER,
        "enable_mp_skip_c_identity": _PADDLE,
        "enable_mp_fused_linear_param_grad_add": _PADDLE,
        "enable_delay_scale_loss": _GLOBAL_LOSS,
    },
    "pipeline_parallel_config": {
        "enable_release_grads": _TRAFFIC,
        "enable_send_recv_overlap": _TRAFFIC,
        "enable_delay_scale_loss": _GLOBAL_LOSS,
        "enable_split_backward": "the schedule decides when weight gradients are computed",
        "disable_partial_send_recv": _PADDLE,
    },
}


def without_effect(keys: PaddleKeys, config: RunConfig) -> dict[str, str]:
    """The reason, for each key that was written and that `config` does not follow."""
    declared = PaddleKeys.model_fields.items()
    found = {key: mark.reason for key, field in declared for mark in marks_of(field, Ignored)}
    found |= {key: reason for key, holds, reason in _conditions(keys, config) if holds}
    found = {key: reason for key, reason in found.items() if key in keys.model_fields_set}
    return found | dict(_tokens(keys, config))


def _conditions(keys: PaddleKeys, config: RunConfig) -> Iterator[tuple[str, bool, str]]:
    strategy, mode = config.strategy, keys.pipeline_schedule_mode
    yield "amp_master_grad", not keys.amp_master_grad, "gradients are always summed in fp32"
    op_lists = "amp_custom_black_list", "amp_custom_white_list"
    for key in "fp16_opt_level", "amp_master_grad", *op_lists:
        yield key, strategy.precision == "fp32", "the precision is fp32"
    yield "scale_loss", strategy.precision != "fp16", "only fp16 scales the loss"
    yield (
        "tokenizer_name_or_path",
        config.values().get("tokenizer") is None
        and bool(find_size(keys.tokenizer_name_or_path or "")),
        "token files need no tokenizer, and none is downloaded for a built-in size",
    )
    yield "sharding", keys.sharding_parallel_degree == 1, "sharding_parallel_degree is 1"
    yield "sharding_parallel_degree", not keys.sharding, "sharding is not set"
    yield (
        "hybrid_parallel_topo_order",
        keys.hybrid_parallel_topo_order != "pp_first",
        "the axes are always in the order pp, dp, tp",
    )
    yield "pipeline_schedule_mode", mode == "eager1f1b", "1F1B runs in its place"
    yield "virtual_pp_degree", not mode.endswith("vpp"), "the schedule is not VPP"
    for key in "pipeline_schedule_mode", "virtual_pp_degree":
        yield key, config.parallel.mesh.get("pp", 1) == 1, "there is no pipeline"
    yield "recompute_granularity", strategy.recompute == "none", "recompute is off"
    yield (
        "offload_recompute_inputs",
        keys.offload_recompute_inputs and not strategy.offload_activations,
        "it needs recompute and to_static",
    )
    yield "eval_steps", not config.evaluation.do_eval, "do_eval is false"
    yield (
        "per_device_eval_batch_size",
        not (config.evaluation.do_eval or keys.do_predict),
        "do_eval is false",
    )


def _tokens(keys: PaddleKeys, config: RunConfig) -> Iterator[tuple[str, str]]:
    """PaddleNLP reads a string only where its parallelism is on, so files have leftovers."""
    is_off = {
        "data_parallel_config": config.strategy.sharding_stage > 0,
        "sharding_parallel_config": config.strategy.sharding_stage == 0,
        "tensor_parallel_config": config.parallel.mesh.get("tp", 1) == 1,
        "pipeline_parallel_config": config.parallel.mesh.get("pp", 1) == 1,
    }
    for key, known in _TOKENS.items():
        for token in getattr(keys, key):
            if token not in known and not is_off.get(key):
                (nearest,) = difflib.get_close_matches(token, known, 1, 0)
                raise InputError(f'unknown token "{token}" in {key}. Did you mean "{nearest}"?')
            yield token, known.get(token, f"it is unknown, and {key} is not in use")
