# Upstream's fine-tuning of the released flow. For CosyVoice3, add --model FunAudioLLM/Fun-CosyVoice3-0.5B-2512.
#   accelerate launch scripts/train_cosyvoice_flow.py --config recipes/cosyvoice/flow_finetune.yaml --train_data my_corpus
model: FunAudioLLM/CosyVoice2-0.5B
dropout: 0.1
# Upstream advises the speaker's mean for a fixed set of voices.
use_spk_embedding: true

# Upstream's 4 GPUs x 2 accumulation steps x 2,000 frames.
global_batch_tokens: 16000
max_tokens_per_device: auto
optim: adam
learning_rate: 1e-5
lr_scheduler_type: constant
max_grad_norm: 5
num_train_epochs: 200
seed: 1986

min_seconds: 1
max_seconds: 60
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
