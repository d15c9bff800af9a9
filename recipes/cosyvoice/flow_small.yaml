# A small flow, for a few minutes on a CPU. Without --model it also fits the built-in codec.
#   accelerate launch scripts/train_cosyvoice_flow.py --config recipes/cosyvoice/flow_small.yaml --train_data my_corpus
hidden_size: 96
num_hidden_layers: 1
num_attention_heads: 2
crop_seconds: 1

global_batch_size: 16
max_steps: 1500
learning_rate: 3e-3
lr_scheduler_type: cosine
warmup_ratio: 0.05
weight_decay: 0.1

logging_steps: 100
eval_steps: 500
