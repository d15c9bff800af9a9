# A reward model with LoRA, for train_preference.py. Add --train_data, and another --model on a GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: rm
global_batch_size: 16
learning_rate: 5.0e-4
warmup_ratio: 0.1
num_train_epochs: 1
eval_ratio: 0.1
