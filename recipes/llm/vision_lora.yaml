# LoRA on a small vision-language model. Each image stays one tile, which suits crops and a CPU.
#   accelerate launch scripts/train_llm.py --config recipes/llm/vision_lora.yaml --train_data my_images.jsonl
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_settings: [do_image_splitting=false]
train_type: lora

global_batch_size: 4
learning_rate: 2e-4
warmup_ratio: 0.1
num_train_epochs: 1
