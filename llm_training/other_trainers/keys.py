"""What the other trainers' keys are to us. `rules.py` has those that need more than a table."""

import re

LLAMA_FACTORY = "LLaMA-Factory"
SWIFT = "ms-swift"
TRAINER = "transformers' Trainer"

SWITCH_OF_PREFIX = {"galore_": "use_galore", "lisa_step": "lisa_activated_layers", "bnb_": "quant_bits"}
"""Options that begin so do nothing without their switch, for the other trainers as for us."""

RENAMED = {
    "model_name_or_path": "model", "cutoff_len": "max_length", "max_seq_length": "max_length",
    "finetuning_type": "train_type", "tuner_type": "train_type", "sft_type": "train_type",
    "default_system": "system", "media_dir": "image_dir", "image_max_pixels": "max_pixels",
    "freeze_vision_tower": "freeze_vit", "freeze_multi_modal_projector": "freeze_aligner",
    "lora_r": "lora_rank", "loraplus_lr_ratio": "lorap_lr_ratio", "enable_liger_kernel": "use_liger_kernel",
    "quantization_bit": "quant_bits", "quantization_type": "bnb_4bit_quant_type",
    "double_quantization": "bnb_4bit_use_double_quant", "galore_update_interval": "galore_update_proj_gap",
    "moe_aux_loss_coef": "router_aux_loss_coef", "dataset_num_proc": "preprocessing_num_workers",
    "split_dataset_ratio": "eval_ratio", "pref_beta": "beta", "pref_ftx": "rpo_alpha",
    "dpo_label_smoothing": "label_smoothing", "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight", "full_determinism": "deterministic", "no_cuda": "use_cpu",
}  # fmt: skip

WITHOUT_EFFECT = re.compile(
    r"""do_train|do_eval|plot_loss|overwrite_cache|run_name|project|logging_\w+|log_\w+|disable_tqdm|trackio_\w+
    |swanlab_\w+|use_swanlab|print_param_status|include_\w+|skip_memory_metrics|greater_is_better|eval_on_start
    |prediction_loss_only|eval_accumulation_steps|eval_do_concat_batches|batch_eval_metrics|acc_strategy|acc_steps
    |compute_accuracy|save_safetensors|safe_serialization|max_shard_size|save_on_each_node|create_checkpoint_symlink
    |add_version|check_model|load_args|load_data_args|ddp_\w+|local_rank|rank|(global|local)_world_size|device_map
    |dataloader_\w+|remove_unused_columns|label_names|length_column_name|preprocessing_batch_size|buffer_size
    |load_from_cache_file|download_mode|lazy_tokenize|shuffle_buffer_size|packing_\w+|padding_side|padding_free
    |use_fast_tokenizer|low_cpu_mem_usage|use_reentrant_gc|(vit_)?gradient_checkpointing_kwargs|use_cache
    |vit_gradient_checkpointing|use_logits_to_keep|tf32|half_precision_backend|fp16_\w+|torch_empty_cache_steps
    |average_tokens_across_devices|accelerator_config|fsdp_config|ds3_gather_for_generation|use_hf|video_\w+
    |audio_sampling_rate|image_min_pixels|model_(type|info|meta|dir|suffix)|template_(backend|meta)|swift_version|hub
    |training_args|ckpt_dir|ray_scope|torchdynamo|mp_parameters|data_seed|enable_npu_model_patch|stopping_strategy
    |max_new_tokens|temperature|top_[kp]|num_beams|repetition_penalty|stream|stop_words|logprobs|max_model_len
    |bnb_4bit_(compute_dtype|quant_storage)|norm_bbox|agent_template|add_non_thinking_prefix|evaluation_\w+
    |(lora_ga|reft|adapter|vllm|sglang|galore|apollo|badam|ppo|oft)_(?!name_or)\w+|loraplus_lr_embedding|pissa_convert
    |num_ppo_epochs|kl_coef|cliprange(_value)?|vf_coef|gamma|lam|num_mini_batches|local_rollout_forward_batch_size
    |num_sample_generations|num_generations|num_iterations|max_completion_length|discopop_tau|lmbda""",
    re.VERBOSE,
)
"""They concern logs, caches and speed, or a feature that another key would have to switch on."""

USUAL_VALUES = {
    "model_revision": ("main", "master"), "task_type": ("causal_lm",), "tuner_backend": ("peft",),
    "sequence_parallel_size": ("1",), "mix_strategy": ("concat",), "dataset_shuffle": ("true",),
    "train_dataloader_shuffle": ("true",), "train_sampling_strategy": ("random",),
    "ignore_pad_token_for_loss": ("true",), "enable_thinking": ("true",),
    "quantization_method": ("bnb", "bitsandbytes"),
}  # fmt: skip
"""With these values, the other trainer does what we always do. For any other key, that value is off or 0."""

DONE_OTHERWISE = {
    "overwrite_output_dir": "nothing is ever overwritten. The same command resumes, so a new run needs a new folder",
    "save_only_model": "a checkpoint always has the optimizer too. export_model.py makes a model of it",
    "packing": "rows are always packed, but a batch still counts rows. --global_batch_tokens fills it by tokens",
    "neat_packing": "packed rows never see each other",
    "streaming": "the data is prepared once, on disk",
    "group_by_length": "packed rows need no grouping",
    "flash_attn": "rows run packed, in torch's own flash kernel",
    "ddp_timeout": "here it ends a run that hangs, and preparing data does not count, so it stays at its default",
    "pure_bf16": "the weights that train are kept in fp32",
    "upcast_layernorm": "the frozen weights stay in the run's precision",
    "use_unsloth": "our own fast path is used",
    "strict": "a malformed row is always an error, unless --on_bad_rows is skip",
}

REASONS = {
    "hub_token": "a token must not stand in a file or a command. Set HF_TOKEN",
    "hf_hub_token": "a token must not stand in a file or a command. Set HF_TOKEN",
    "fsdp": "FSDP is not supported. --deepspeed zero3 shards the same things",
    "label_smoothing_factor": "the cross-entropy is not smoothed. docs/change-a-loss.md shows how to change it",
    "predict_with_generate": "evaluation does not generate. generate_text.py --input scores a checkpoint",
    "do_predict": "generate_text.py --input does that",
    "model_revision": "download that revision, and give its folder",
    "resize_vocab": "the vocabulary is never changed. Add the tokens to the model first",
    "new_special_tokens": "the vocabulary is never changed. Add the tokens to the model first",
    "add_special_tokens": "the vocabulary is never changed. Add the tokens to the model first",
    "interleave_probs": "write a row count after each data set instead, such as NAME#5000",
    "mix_strategy": "data sets are always joined and shuffled. NAME#5000 sets the rows of one",
    "use_llama_pro": "use --train_type llamapro, which also adds the blocks",
    "shift_attn": "shifted sparse attention is not supported",
    "sequence_parallel_size": "a row is never split over GPUs",
    "freeze_llm": "the language model always trains, or takes the adapter",
    "freeze_language_model": "the language model always trains, or takes the adapter",
    "vit_lr": "all parts train at one learning rate",
    "aligner_lr": "all parts train at one learning rate",
    "auto_find_batch_size": "--max_tokens_per_device auto fits the memory, and keeps the batch",
    "lr_scheduler_kwargs": "--min_lr_ratio sets the schedule's floor, and it has no other settings",
    "use_badam": "BAdam is not supported. LISA also trains a few blocks at a time",
    "use_apollo": "APOLLO is not supported. GaLore is",
    "use_vllm": "rollouts are sampled by the trainer itself",
    "galore_layerwise": "GaLore updates all layers together",
    "galore_optim_per_parameter": "GaLore updates all layers together",
    "galore_quantization": "GaLore's projections are not quantized",
    "tokenized_path": "give the raw data. Its prepared form is cached by itself",
}

DEFAULTS = {
    TRAINER: {},
    LLAMA_FACTORY: {
        "learning_rate": "5e-5", "lr_scheduler_type": "linear", "per_device_train_batch_size": "8",
        "max_length": "2048", "truncation_strategy": "right", "eval_ratio": "0", "gradient_checkpointing": "true",
        "beta": "0.1", "simpo_gamma": "0.5", "galore_rank": "16", "galore_scale": "2", "galore_update_proj_gap": "200",
    },
    SWIFT: {
        "per_device_train_batch_size": "1", "weight_decay": "0.1", "adam_beta2": "0.95", "lora_dropout": "0.05",
        "eval_ratio": "0", "gradient_checkpointing": "true",
    },
}  # fmt: skip
"""Theirs, where they differ from ours and matter. They are taken over, so that the run is the one that was meant."""

OF_LLAMA_FACTORY = {
    "finetuning_type",
    "cutoff_len",
    "dataset_dir",
    "lora_target",
    "pref_loss",
    "pref_beta",
    "plot_loss",
}
OF_SWIFT = {"dataset", "val_dataset", "tuner_type", "rlhf_type", "swift_version", "split_dataset_ratio", "torch_dtype"}
