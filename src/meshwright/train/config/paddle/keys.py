"""The keys and defaults of PaddleNLP's and PaddleMIX's configs, but for those that we share."""

from typing import Annotated, Literal, NamedTuple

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


class Becomes(NamedTuple):
    """Marks a key whose value is simply that of this key of ours."""

    key: str


class Ignored(NamedTuple):
    """Marks a key that never has an effect here."""

    reason: str


KERNELS = Ignored("meshwright chooses and fuses the kernels itself")
TRAFFIC = Ignored("meshwright packs, orders and overlaps the communication itself")
PADDLE = Ignored("it means nothing outside Paddle")
_NAMES = Ignored("weights keep the names and shapes that transformers gives them")
_READING = Ignored("every rank reads ahead of the step, in one thread")
_DP = Ignored("dp is what the other axes leave of the job's ranks, as in PaddleNLP")
_CUTS = Ignored("a pipeline is cut between the model's repeated modules")
_ALL_LAYERS = Ignored("recomputation applies to all layers or to none")
_TIMERS = Ignored("there are no timers for phases; --profile writes a trace")


class PaddleKeys(BaseModel):
    """A key with no mark is read by a rule in `translation`."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    model_name_or_path: Annotated[Name | None, Becomes("model")] = None
    tokenizer_name_or_path: Name | None = None
    continue_training: Annotated[bool, Becomes("pretrained")] = False
    input_dir: Annotated[Name | None, Becomes("data")] = None
    max_seq_length: Annotated[Whole | None, Becomes("seq_len")] = None
    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    max_steps: Annotated[Whole, Becomes("steps")] = -1
    learning_rate: Annotated[Real, Becomes("lr")] = 5e-5
    min_learning_rate: Annotated[Real, Becomes("min_lr")] = 1e-5
    lr_scheduler_type: Annotated[Name, Becomes("lr_schedule")] = "linear"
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
    hybrid_parallel_topo_order: Annotated[Literal["pp_first", "sharding_first"], AnyCase] = (
        "pp_first"
    )
    pipeline_schedule_mode: Annotated[ScheduleMode, AnyCase] = "1f1b"
    virtual_pp_degree: Whole = 1
    to_static: bool = False

    recompute: bool = False
    recompute_granularity: Annotated[Literal["full", "full_attn", "core_attn"], AnyCase] = "full"
    offload_recompute_inputs: bool = False
    offload_optim: bool = False
    tensorwise_offload_optimizer: bool = False

    output_dir: Annotated[Name | None, Becomes("out")] = None
    overwrite_output_dir: Annotated[bool, Becomes("overwrite")] = False
    resume_from_checkpoint: str | None = None
    do_predict: bool = False
    logging_steps: Annotated[Count, Becomes("log_every")] = 500
    save_steps: Annotated[Count, Becomes("save_every")] = 500
    save_total_limit: Whole = 0
    eval_steps: Count | None = None
    per_device_eval_batch_size: Annotated[Count, Becomes("rank_eval_batch_size")] = 8
    ignore_save_lr_and_optim: bool = False
    ignore_load_lr_and_optim: bool = False
    disable_tqdm: bool = False

    config_file: Annotated[Name | None, Becomes("model")] = None
    feature_path: Annotated[Name | None, Becomes("data")] = None
    vae_name_or_path: Annotated[Name | None, Becomes("vae")] = None
    image_logging_steps: Whole = -1
    num_inference_steps: Annotated[Whole | None, Becomes("preview_steps")] = None
    logging_dir: Annotated[Name | None, Becomes("tensorboard_dir")] = None

    use_flash_attention: Annotated[bool, KERNELS] = False
    use_fused_rms_norm: Annotated[bool, KERNELS] = False
    use_fused_rope: Annotated[bool, KERNELS] = False
    fused_linear: Annotated[bool, KERNELS] = False
    fused_linear_param_grad_add: Annotated[bool, KERNELS] = False
    enable_linear_fused_grad_add: Annotated[bool, KERNELS] = False
    enable_xformers_memory_efficient_attention: Annotated[bool, KERNELS] = False
    fuse_allreduce_split_to_reducescatter: Annotated[bool, TRAFFIC] = False
    enable_auto_parallel: Annotated[bool, PADDLE] = False
    use_intermediate_api: Annotated[bool, PADDLE] = False
    model_type: Annotated[str, PADDLE] = "llama"
    eliminate_transpose: Annotated[bool, PADDLE] = False
    auto_parallel_resume_form_hybrid_parallel: Annotated[bool, PADDLE] = False
    recompute_use_reentrant: Annotated[bool, PADDLE] = False
    pp_recompute_interval: Annotated[Whole, PADDLE] = 1
    fuse_sequence_parallel_allreduce: Annotated[bool, PADDLE] = False
    fuse_attention_qkv: Annotated[bool, _NAMES] = False
    fuse_attention_ffn: Annotated[bool, _NAMES] = False
    dataloader_num_workers: Annotated[Whole, _READING] = 0
    distributed_dataloader: Annotated[bool, _READING] = False
    data_parallel_degree: Annotated[Whole, _DP] = -1
    dp_degree: Annotated[Whole, _DP] = 1
    virtual_pipeline_seg_method: Annotated[str, _CUTS] = ""
    no_recompute_layers: Annotated[
        Annotated[tuple[Whole, ...], BeforeValidator(listed)], _ALL_LAYERS
    ] = ()
    skip_profile_timer: Annotated[bool, _TIMERS] = True

    data_parallel_config: Words = ()
    sequence_parallel_config: Words = ()
    sharding_parallel_config: Words = ()
    tensor_parallel_config: Words = ()
    pipeline_parallel_config: Words = ()
