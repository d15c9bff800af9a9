"""What becomes of each key of a DeepSpeed file. A key that is not listed here is refused.

Keys are spelled with dots between their levels. An entry that names a section stands for all keys in it.
"""

from typing import Any

ZERO = "zero_optimization"


def _within(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]


# These go to DeepSpeed. A test trains under each, and fails for one that it does not cover.
PASSED_ON = {
    *_within(
        ZERO,
        "stage",
        "allgather_bucket_size",
        "allgather_partitions",
        "contiguous_gradients",
        "memory_efficient_linear",
        "overlap_comm",
        "reduce_bucket_size",
        "reduce_scatter",
        "stage3_allgather_sequential",
        "stage3_max_live_parameters",
        "stage3_max_reuse_distance",
        "stage3_model_persistence_threshold",
        "stage3_param_persistence_threshold",
        "stage3_prefetch_bucket_size",
        "stage3_use_all_reduce_for_fetch_params",
        "sub_group_size",
        "use_multi_rank_bucket_allreduce",
    ),
    *_within(f"{ZERO}.offload_optimizer", "device", "pin_memory"),
    *_within(f"{ZERO}.offload_param", "device", "pin_memory"),
    *_within(
        "fp16",
        "consecutive_hysteresis",
        "hysteresis",
        "initial_scale_power",
        "loss_scale",
        "loss_scale_window",
        "min_loss_scale",
    ),
    *_within("comms_logger", "enabled", "debug", "prof_all", "prof_ops", "verbose"),
    *_within(
        "flops_profiler",
        "enabled",
        "detailed",
        "module_depth",
        "output_file",
        "profile_step",
        "recompute_fwd_factor",
        "top_modules",
    ),
    "communication_data_type",
    "dump_state",
    "memory_breakdown",
    "steps_per_print",
    "wall_clock_breakdown",
    "zero_allow_untested_optimizer",
}

# Each of these sets one option: its name, and its type.
NUMBERS = {
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "train_batch_size": ("global_batch_size", int),
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", int),
    "gradient_clipping": ("max_grad_norm", float),
    "optimizer.params.lr": ("learning_rate", float),
    "optimizer.params.eps": ("adam_epsilon", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "scheduler.params.warmup_max_lr": ("learning_rate", float),
    "scheduler.params.warmup_num_steps": ("warmup_steps", int),
    "scheduler.params.total_num_steps": ("max_steps", int),
}

# A monitor's section, and its name in --report_to.
MONITORS = {"tensorboard": "tensorboard", "wandb": "wandb", "comet": "comet_ml"}

# The trackers read these settings from their environment variables.
MONITOR_VARIABLES = {
    "wandb.project": "WANDB_PROJECT",
    "wandb.team": "WANDB_ENTITY",
    "wandb.group": "WANDB_RUN_GROUP",
    "comet.project": "COMET_PROJECT_NAME",
    "comet.workspace": "COMET_WORKSPACE",
    "comet.api_key": "COMET_API_KEY",
    "comet.experiment_name": "COMET_START_EXPERIMENT_NAME",
    "comet.online": "COMET_START_ONLINE",
}

# Trainyard does what these ask for by itself.
TAKEN_OVER = {
    *NUMBERS,
    *MONITOR_VARIABLES,
    *(f"{section}.enabled" for section in (*MONITORS, "bf16", "fp16")),
    "optimizer.type",
    *_within("optimizer.params", "betas", "amsgrad", "adam_w_mode", "torch_adam"),
    "scheduler.type",
    *_within("scheduler.params", "warmup_type", "warmup_min_lr", "warmup_min_ratio", "cos_min_ratio"),
    f"{ZERO}.stage3_gather_16bit_weights_on_model_save",
}

_ONLY_SPEED = "it only affects speed, and checkpoints are not tested under it"
_FETCHES_WHOLE_MODULES = "it only affects speed, and DeepSpeed's backward pass can crash under it"
_OWN_CHECKPOINTS = "Trainyard writes its own checkpoints"
_OWN_LOSS_SCALING = "the loss is already divided by its global count"
_FOR_NVME = "it is for NVMe offload"
_OWN_BUFFERS = "Trainyard decides which tensors stay in fp32"
_NOT_READ = "DeepSpeed does not read it either"
_SAME_RUN = "a resumed run continues the tracker's run"

# These never reach DeepSpeed, and the result is the same without them: the value that holds instead, and why.
# Any other value gets a note in the log.
OVERRIDDEN: dict[str, tuple[Any, str]] = {
    f"{ZERO}.round_robin_gradients": (False, "it only affects speed, and DeepSpeed would mix up the saved weights"),
    f"{ZERO}.leaf_module": (None, _FETCHES_WHOLE_MODULES),
    f"{ZERO}.stage3_module_granularity_threshold": (0, _FETCHES_WHOLE_MODULES),
    f"{ZERO}.parameter_alignment": (False, _ONLY_SPEED),
    f"{ZERO}.retain_gpu_grad_partition_until_step": (False, _ONLY_SPEED),
    f"{ZERO}.zero_hpz_partition_size": (1, _ONLY_SPEED),
    f"{ZERO}.legacy_stage1": (False, _ONLY_SPEED),
    f"{ZERO}.reflow": (None, _ONLY_SPEED),
    f"{ZERO}.offload_optimizer.super_offload": (False, _ONLY_SPEED),
    f"{ZERO}.offload_optimizer.cpuadam_cores_perc": (None, _ONLY_SPEED),
    f"{ZERO}.cpu_offload_use_pin_memory": (None, "DeepSpeed no longer reads it; set pin_memory"),
    f"{ZERO}.compute_grad_norm": (True, "non-finite steps must be noticed"),
    f"{ZERO}.ignore_unused_parameters": (True, "an unused parameter gets a gradient of zeros"),
    f"{ZERO}.override_module_apply": (True, "the weights are initialised before they are sharded"),
    f"{ZERO}.elastic_checkpoint": (False, _OWN_CHECKPOINTS),
    f"{ZERO}.load_from_fp32_weights": (True, _OWN_CHECKPOINTS),
    f"{ZERO}.pipeline_loading_checkpoint": (False, _OWN_CHECKPOINTS),
    f"{ZERO}.enable_sanity_checks": (False, "it is for debugging DeepSpeed"),
    f"{ZERO}.log_trace_cache_warnings": (False, "it is for debugging DeepSpeed"),
    f"{ZERO}.save_muon_momentum_buffer_in_memory": (False, _FOR_NVME),
    **dict.fromkeys(
        [
            *_within(
                f"{ZERO}.offload_optimizer", "nvme_path", "buffer_count", "pipeline_read", "pipeline_write", "fast_init"
            ),
            *_within(f"{ZERO}.offload_param", "nvme_path", "buffer_count", "buffer_size", "max_in_cpu"),
            "aio",
        ],
        (None, _FOR_NVME),
    ),
    "bf16.check_grad_overflow": (True, "non-finite steps must be noticed"),
    "bf16.immediate_grad_update": (False, _ONLY_SPEED),
    "fp16.auto_cast": (False, "the forward pass already runs under torch's autocast"),
    "data_types.buffer_dtype": (None, _OWN_BUFFERS),
    "data_types.keep_in_fp32_modules": (None, _OWN_BUFFERS),
    "zero_force_ds_cpu_optimizer": (False, "torch's fused Adam runs the offloaded step"),
    "prescale_gradients": (False, _OWN_LOSS_SCALING),
    "gradient_predivide_factor": (1, _OWN_LOSS_SCALING),
    "managed_gradient_accumulation": (True, "Trainyard decides where a step ends"),
    "disable_allgather": (False, _ONLY_SPEED),
    "disable_python_gc": (False, _ONLY_SPEED),
    "dataloader_drop_last": (False, "every example is used"),
    "activation_checkpointing": (None, "it is for models that call DeepSpeed's own; use --gradient_checkpointing"),
    "checkpoint": (None, _OWN_CHECKPOINTS),
    "log_level": (None, "Trainyard shows DeepSpeed's warnings"),
    "timers": (None, "metrics.jsonl has the throughput"),
    "comms_config": (None, _NOT_READ),
    "monitor_config": (None, _NOT_READ),
    "csv_monitor": (None, "metrics.jsonl has the numbers"),
    "tensorboard.output_path": (None, "the curves go to tensorboard/ in the run folder"),
    "tensorboard.job_name": (None, "the curves go to tensorboard/ in the run folder"),
    "comet.samples_log_interval": (None, "--logging_steps decides that"),
    "comet.experiment_key": (None, _SAME_RUN),
    "comet.mode": (None, _SAME_RUN),
}

_FP32_OPTIMIZER = "the optimizer and the checkpoints keep fp32 weights"
_OTHER_RESULT = "it would change the result"

# These ask for other arithmetic or other memory: the one value that can be honoured, and why.
ONLY_VALUE: dict[str, tuple[Any, str]] = {
    f"{ZERO}.offload_optimizer.ratio": (1, "checkpoints need the whole optimizer in one place"),
    f"{ZERO}.zero_quantized_weights": (False, _OTHER_RESULT),
    f"{ZERO}.zero_quantized_nontrainable_weights": (False, _OTHER_RESULT),
    f"{ZERO}.zero_quantized_gradients": (False, _OTHER_RESULT),
    f"{ZERO}.zenflow": (None, _OTHER_RESULT),
    "bf16.bf16_master_weights_and_grads": (False, _FP32_OPTIMIZER),
    "bf16.bf16_optimizer_states": (False, _FP32_OPTIMIZER),
    "fp16.fp16_master_weights_and_grads": (False, _FP32_OPTIMIZER),
    "data_types.grad_accum_dtype": ("fp32", "gradients accumulate in fp32"),
    "data_types.param_dtype": (None, "--precision decides that"),
    "gradient_allreduce_op": ("mean", _OTHER_RESULT),
    "optimizer.legacy_fusion": (False, "torch's fused Adam runs the step"),
    "scheduler.params.last_batch_iteration": (-1, "the checkpoint decides where the schedule goes on"),
}

KNOWN = {*PASSED_ON, *TAKEN_OVER, *OVERRIDDEN, *ONLY_VALUE}

# Other spellings that DeepSpeed reads, and the one that the tables above use.
ALIASES = {
    "bfloat16": "bf16",
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": f"{ZERO}.stage3_gather_16bit_weights_on_model_save",
    **{
        f"{ZERO}.{name}": f"{ZERO}.stage3_{name}"
        for name in (
            "allgather_sequential",
            "gather_16bit_weights_on_model_save",
            "max_live_parameters",
            "max_reuse_distance",
            "model_persistence_threshold",
            "module_granularity_threshold",
            "param_persistence_threshold",
            "prefetch_bucket_size",
            "use_all_reduce_for_fetch_params",
        )
    },
}

# Old switches, and the section whose device they set.
OFFLOAD_SWITCHES = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}


def is_section(key: str) -> bool:
    """Whether the keys inside this one are listed one by one."""
    return any(known.startswith(f"{key}.") for known in KNOWN)
