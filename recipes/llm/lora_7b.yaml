# LoRA on a 7B instruction model, on one GPU or more. Add --train_data.
# On a small GPU, add --gradient_checkpointing true.
model: Qwen/Qwen2.5-7B-Instruct
train_type: lora
lora_rank: 16
lora_alpha: 32
max_length: 2048
global_batch_size: 32
max_tokens_per_device: auto
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 2
