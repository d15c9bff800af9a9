# A small model for a CPU and up to an hour or so of speech.
#   accelerate launch scripts/train_ernie_sat.py --config recipes/ernie_sat/small.yaml --train_data my_corpus
hidden_size: 96
num_hidden_layers: 2
num_attention_heads: 2
intermediate_size: 192
postnet_channels: 64
phones_on_frames: true
dropout: 0

global_batch_tokens: 1000
learning_rate: 3e-3
lr_scheduler_type: cosine
warmup_ratio: 0.05
weight_decay: 0.1
num_train_epochs: 20

logging_steps: 100
eval_steps: 250
