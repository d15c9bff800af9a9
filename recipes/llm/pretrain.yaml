# Continued pre-training on plain text. Add --model and --train_data; --from_scratch true forgets the weights.
stage: pt
train_type: full
max_length: 2048
global_batch_tokens: 262144
max_tokens_per_device: auto
learning_rate: 1.0e-4
warmup_ratio: 0.02
weight_decay: 0.1
adam_beta2: 0.95
num_train_epochs: 1
eval_ratio: 0.002
