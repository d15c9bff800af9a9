# LoRA on an instruction model. Add --train_data, and another --model on a GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_type: lora
lora_rank: 8
lora_alpha: 32
global_batch_size: 8
learning_rate: 3.0e-4
warmup_ratio: 0.05
num_train_epochs: 3
logging_steps: 5
eval_steps: 50
