# Full fine-tuning of a 7B instruction model. Add --train_data. Its weights, gradients and Adam's state take about 140 GB,
# which ZeRO-3 spreads over the GPUs: use four or more of 80 GB, or add --deepspeed zero3_offload.
model: Qwen/Qwen2.5-7B-Instruct
train_type: full
deepspeed: zero3
max_length: 4096
global_batch_size: 128
max_tokens_per_device: auto
gradient_checkpointing: true
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
weight_decay: 0.1
adam_beta2: 0.95
num_train_epochs: 2
