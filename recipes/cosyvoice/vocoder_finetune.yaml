# Fine-tunes the released vocoder on upstream's crops and batch, against new discriminators.
#   accelerate launch scripts/train_vocoder.py --config recipes/cosyvoice/vocoder_finetune.yaml --train_data my_corpus
model: FunAudioLLM/CosyVoice2-0.5B
crop_seconds: 1.04
global_batch_size: 38
discriminator_warmup_steps: 500

optim: adam
# Upstream's 2e-4 is for a vocoder that starts from nothing.
learning_rate: 2e-5
lr_scheduler_type: constant
max_grad_norm: 5
max_steps: 20000
min_sample_rate: 16000

logging_steps: 50
eval_steps: 1000
save_steps: 1000
# No early stop: the mel error may rise while the discriminators make the sound better.
save_best_limit: 5
