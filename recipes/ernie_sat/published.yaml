# The published model: 68 million parameters, 2 to 4 days on 8 GPUs. Add --text_masking true for the bilingual variant.
#   accelerate launch --multi_gpu --num_processes 8 scripts/train_ernie_sat.py \
#       --config recipes/ernie_sat/published.yaml --train_data vctk --alignments vctk_textgrids
hidden_size: 384
num_hidden_layers: 4
num_attention_heads: 2
intermediate_size: 1536
postnet_channels: 256
phones_on_frames: false
dropout: 0.2
mlm_prob: 0.8
mean_phn_span: 8

# Upstream takes 320 utterances a step. These are as many frames, at 2.5 seconds an utterance.
global_batch_tokens: 64000
# Not `auto`: the batch norms take their statistics from a micro-batch, so its size is part of the recipe.
max_tokens_per_device: 16000
optim: adam
learning_rate: 8.069e-4  # Noam's peak, (384 * 4000) ** -0.5
lr_scheduler_type: noam
warmup_steps: 4000
max_grad_norm: 1.0
num_train_epochs: 1500
seed: 0

eval_ratio: 0.01
dataloader_num_workers: 8
logging_steps: 100
eval_steps: 2000
save_steps: 2000
