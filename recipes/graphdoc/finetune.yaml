# Fine-tunes a model that was pre-trained with small.yaml. For one of the published size, use --learning_rate 5e-5.
#   accelerate launch scripts/train_graphdoc.py --config recipes/graphdoc/finetune.yaml \
#       --model outputs/pretrained/final --task label --train_data my_forms
dropout: 0.2
layout_jitter: 0.15
sentence_dropout: 0.15
global_batch_size: 4
max_tokens_per_device: auto
learning_rate: 1e-3
lr_scheduler_type: cosine
warmup_ratio: 0.1
weight_decay: 0.1
num_train_epochs: 100

logging_steps: 100
eval_steps: 500
