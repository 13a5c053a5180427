"""The keys and defaults of PaddleNLP and PaddleMIX, less those that are keys of ours too."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from meshwright.train.config.keys import AnyCase, Count, Name, Names, Real, Whole, listed, lowered

Words = Annotated[Names, AnyCase]
ScheduleMode = Literal["1f1b", "fthenb", "eager1f1b", "vpp", "zbh1", "zbvpp"]
Sharding = Literal["stage1", "stage2", "stage3", "offload"]

SHARED_DEFAULTS = {
    "seed": 42,
    "weight_decay": 0.0,
    "sequence_parallel": False,
    "device": "gpu",
    "do_train": False,
    "do_eval": False,
    "eval_batches": 10,
    "use_ema": False,
}
"""What our own keys are in a file of PaddleNLP's, unless it says otherwise."""

LANGUAGE_DEFAULTS = {
    "split": "949,50,1",
    "no_decay": ("bias", "norm"),
    "fit_vocabulary": True,
    "max_seq_length": 1024,
}
DIFFUSION_DEFAULTS = {
    "feature_path": "data/fastdit_imagenet256",
    "output_dir": "output_dir",
    "learning_rate": 1e-4,
    "min_learning_rate": 0,
    "lr_scheduler_type": "cosine",
    "max_grad_norm": 0,
    "logging_steps": 10,
    "image_logging_steps": 1000,
    "disable_tqdm": True,
}
"""Those of PaddleMIX's DiT trainer."""


class PaddleKeys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    model_name_or_path: Name | None = None
    tokenizer_name_or_path: Name | None = None
    continue_training: bool = False
    input_dir: Name | None = None
    max_seq_length: Whole | None = None
    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    max_steps: Whole = -1
    learning_rate: Real = 5e-5
    min_learning_rate: Real = 1e-5
    lr_scheduler_type: Name = "linear"
    max_grad_norm: Real = 1.0
    bf16: bool = False
    fp16: bool = False
    fp16_opt_level: Annotated[Literal["o1", "o2"], AnyCase] = "o1"
    amp_master_grad: bool = False
    amp_custom_black_list: Words = ()
    amp_custom_white_list: Words = ()
    scale_loss: Real = 32768

    tensor_parallel_degree: Whole = -1
    pipeline_parallel_degree: Whole = -1
    sep_parallel_degree: Whole = -1
    context_parallel_degree: Whole = -1
    sharding: Annotated[tuple[Sharding, ...], BeforeValidator(lambda v: listed(lowered(v)))] = ()
    sharding_parallel_degree: Whole = -1
    data_parallel_degree: Whole = -1
    hybrid_parallel_topo_order: Annotated[Literal["pp_first", "sharding_first"], AnyCase] = (
        "pp_first"
    )
    pipeline_schedule_mode: Annotated[ScheduleMode, AnyCase] = "1f1b"
    virtual_pp_degree: Whole = 1
    virtual_pipeline_seg_method: str = ""
    to_static: bool = False
    fuse_attention_qkv: bool = False
    fuse_attention_ffn: bool = False

    recompute: bool = False
    recompute_granularity: Annotated[Literal["full", "full_attn", "core_attn"], AnyCase] = "full"
    no_recompute_layers: Annotated[tuple[Whole, ...], BeforeValidator(listed)] = ()
    use_flash_attention: bool = False
    use_fused_rms_norm: bool = False
    use_fused_rope: bool = False
    fused_linear: bool = False
    fused_linear_param_grad_add: bool = False
    enable_linear_fused_grad_add: bool = False
    fuse_allreduce_split_to_reducescatter: bool = False
    dataloader_num_workers: Whole = 0

    output_dir: Name | None = None
    overwrite_output_dir: bool = False
    resume_from_checkpoint: str | None = None
    do_predict: bool = False
    logging_steps: Count = 500
    save_steps: Count = 500
    save_total_limit: Whole = 0
    eval_steps: Count | None = None
    per_device_eval_batch_size: Count = 8
    ignore_save_lr_and_optim: bool = False
    ignore_load_lr_and_optim: bool = False
    disable_tqdm: bool = False
    skip_profile_timer: bool = True
    report_to: Any = None

    config_file: Name | None = None
    feature_path: Name | None = None
    vae_name_or_path: Name | None = None
    image_logging_steps: Whole = -1
    num_inference_steps: Whole | None = None
    logging_dir: Name | None = None
    dp_degree: Whole = 1
    enable_xformers_memory_efficient_attention: bool = False

    enable_auto_parallel: bool = False
    use_intermediate_api: bool = False
    model_type: str = "llama"
    auto_parallel_resume_form_hybrid_parallel: bool = False
    recompute_use_reentrant: bool = False
    eliminate_transpose: bool = False
    pp_recompute_interval: Whole = 1
    fuse_sequence_parallel_allreduce: bool = False
    distributed_dataloader: bool = False

    data_parallel_config: Words = ()
    sequence_parallel_config: Words = ()
    sharding_parallel_config: Words = ()
    tensor_parallel_config: Words = ()
    pipeline_parallel_config: Words = ()
