# A small vocoder, for half an hour on a CPU. Without --model it fits CosyVoice2's mel.
#   accelerate launch scripts/train_vocoder.py --config recipes/cosyvoice/vocoder_small.yaml --train_data my_corpus
base_channels: 64
crop_seconds: 0.4
global_batch_size: 4

# A step with the discriminators takes five times as long.
max_steps: 4000
mel_only_steps: 3700
discriminator_warmup_steps: 100
learning_rate: 2e-3
lr_scheduler_type: cosine
min_lr_ratio: 0.1

logging_steps: 100
eval_steps: 500
