# Full fine-tuning with ms-swift's default settings. Add --model, --train_data and, on GPUs, --deepspeed zero3.
train_type: full
global_batch_size: 16
max_tokens_per_device: auto
learning_rate: 1.0e-5
lr_scheduler_type: cosine
weight_decay: 0.1
adam_beta2: 0.95
num_train_epochs: 3
gradient_checkpointing: true
