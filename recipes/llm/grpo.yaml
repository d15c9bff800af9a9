# GRPO with LoRA on problems that have an answer, for train_grpo.py. It is sized for a CPU. Add --train_data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward_funcs: [accuracy, repetition]
global_batch_size: 2
num_generations: 4
max_completion_length: 128
learning_rate: 1.0e-5
eval_ratio: 0.004
logging_steps: 1
