# LoRA on a small vision-language model. Each image becomes one tile of 256 pixels, which suits crops and a CPU.
# For photographs or whole pages, remove image_settings.
#   accelerate launch scripts/train_llm.py --config recipes/llm/vision_lora.yaml --train_data my_images.jsonl
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_settings: [do_image_splitting=false, "max_image_size={longest_edge: 256}", image_seq_len=16]
train_type: lora

global_batch_size: 4
learning_rate: 5e-4
warmup_ratio: 0.1
num_train_epochs: 1
