# Pre-training at the published size: 320,000 pages on 4 GPUs. The optimiser's settings are not confirmed by the release.
#   accelerate launch --multi_gpu --num_processes 4 scripts/train_graphdoc.py \
#       --config recipes/graphdoc/published.yaml --train_data rvl-cdip/train
task: pretrain
sentence_encoder: sentence-transformers/roberta-base-nli-stsb-mean-tokens
backbone: swin_t
backbone_weights: timm/swin_tiny_patch4_window7_224.ms_in1k  # upstream starts from a PubLayNet detector
fpn_channels: 256
image_size: 512
hidden_size: 768
num_hidden_layers: 12
num_attention_heads: 12
intermediate_size: 3072
neighbours: 36
dropout: 0.1
mlm_probability: 0.15

global_batch_size: 120
# Not `max_tokens_per_device: auto`, which counts regions: here it is the images that fill the memory.
gradient_accumulation_steps: 2
optim: adam
learning_rate: 5e-5
lr_scheduler_type: linear
warmup_ratio: 0.1
num_train_epochs: 10

eval_ratio: 0.005
dataloader_num_workers: 8
logging_steps: 100
eval_steps: 2000
save_steps: 2000
