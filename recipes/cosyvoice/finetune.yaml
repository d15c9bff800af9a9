# Upstream's fine-tuning of the released model. Precision is bf16 where the GPU has it.
#   accelerate launch scripts/train_cosyvoice.py --config recipes/cosyvoice/finetune.yaml --train_data my_corpus
model: FunAudioLLM/CosyVoice2-0.5B
bistream_prob: 0.5
lsm_weight: 0

# Upstream's 4 GPUs x 2 accumulation steps x about 1,000 tokens.
global_batch_tokens: 8000
max_tokens_per_device: auto
optim: adam
learning_rate: 1e-5
lr_scheduler_type: constant
max_grad_norm: 5
num_train_epochs: 200
seed: 1986

min_seconds: 1
max_seconds: 60
max_text_tokens: 200
min_text_tokens_per_second: 0.05
max_text_tokens_per_second: 100
min_sample_rate: 16000

logging_steps: 50
eval_steps: 500
eval_every_epoch: true
save_steps: 500
# A small corpus overfits long before the last epoch. final/ is the best step. Upstream averages its five best
# checkpoints, as `export_model.py --best 5` does.
early_stopping_patience: 10
save_best_limit: 5
load_best_model_at_end: true
