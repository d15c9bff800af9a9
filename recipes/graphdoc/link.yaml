# A small model that labels regions and pairs keys with values. It downloads a sentence encoder of 90 MB.
#   accelerate launch scripts/train_graphdoc.py --config recipes/graphdoc/link.yaml --train_data my_forms
task: link
sentence_encoder: [ngrams, sentence-transformers/all-MiniLM-L6-v2]
backbone: none
hidden_size: 96
num_hidden_layers: 3
num_attention_heads: 4
intermediate_size: 192
neighbours: 12

dropout: 0.2
layout_jitter: 0.15
sentence_dropout: 0.15
global_batch_size: 4
learning_rate: 1e-3
lr_scheduler_type: cosine
warmup_ratio: 0.1
weight_decay: 0.1
num_train_epochs: 100

logging_steps: 100
eval_steps: 500
