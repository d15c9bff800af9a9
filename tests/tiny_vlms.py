"""Tiny vision-language models with real processors, and transformers' own way to batch for them."""

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny_llms import make_tokenizer

ARCHITECTURES = ("qwen2_5_vl", "gemma3", "smolvlm")
_TEXT = {
    "vocab_size": 360, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None, "initializer_range": 0.2,
}  # fmt: skip
_TOWER = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16,
    "patch_size": 4,
}  # fmt: skip


def _template(placeholder, takes_text):
    text = "{% if message.content is string %}{{ message.content }}{% endif %}" if takes_text else ""
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n" + text + "{% for part in message.content %}"
        "{% if part['type'] == 'image' %}" + placeholder + "{% elif part['type'] == 'text' %}{{ part['text'] }}"
        "{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer_with(**named):
    tokenizer = make_tokenizer(None)
    tokenizer._set_model_specific_special_tokens(named)
    tokenizer.add_tokens(list(named.values()), special_tokens=True)
    return tokenizer, {name: tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}


def _qwen2_5_vl():
    tokenizer, ids = _tokenizer_with(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    template = _template("<|vision_start|><|image_pad|><|vision_end|>", takes_text=True)
    processor = transformers.Qwen2_5_VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(), template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    tower.update(patch_size=4, window_size=16, fullatt_block_indexes=[1], initializer_range=0.2)
    tokens = {f"{name}_id": value for name, value in ids.items()}
    return processor, {"text_config": {**_TEXT, "rope_parameters": rope}, "vision_config": tower, **tokens}


def _gemma3():
    tokenizer, ids = _tokenizer_with(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<start_of_image>", True), image_seq_length=4)
    tokens = {f"{name}_index": value for name, value in ids.items()}
    text = {**_TEXT, "head_dim": 8, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, {"text_config": text, "vision_config": _TOWER, "mm_tokens_per_image": 4, **tokens}


def _smolvlm():
    tokenizer, ids = _tokenizer_with(
        image_token="<image>", fake_image_token="<fake_token_around_image>", global_image_token="<global-img>"
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, 4, _template("<image>", takes_text=False))
    settings = {"text_config": {"model_type": "llama", **_TEXT}, "vision_config": _TOWER, "scale_factor": 2}
    return processor, {**settings, "image_token_id": ids["image_token"], "pad_token_id": 2}


def save_vlm(folder, architecture):
    processor, settings = {"qwen2_5_vl": _qwen2_5_vl, "gemma3": _gemma3, "smolvlm": _smolvlm}[architecture]()
    torch.manual_seed(0)
    model_type = "idefics3" if architecture == "smolvlm" else architecture
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.named_parameters():
        if "projector" in name or "connector" in name:  # Gemma's starts at zero, which would hide the image.
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def noise_image(seed, size=(24, 16)):
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


def as_parts(messages):
    def parts(text):
        pieces = text.replace("<image>", "\0<image>\0").split("\0")
        return [
            {"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces if piece
        ]

    return [{**turn, "content": parts(turn["content"])} for turn in messages]


def own_inputs(processor, messages, images):
    """One row with its labels, worked out without the project: all that follows an assistant's header is trained."""
    text = processor.apply_chat_template(as_parts(messages), tokenize=False)
    inputs = processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    tokens = inputs["input_ids"][0].tolist()
    header = processor.tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    labels = torch.full_like(inputs["input_ids"], -100)
    for start in range(len(header), len(tokens)):
        if tokens[start - len(header) : start] == header:
            end = tokens.index(processor.tokenizer.eos_token_id, start) + 1
            labels[0, start:end] = inputs["input_ids"][0, start:end]
    return {**inputs, "labels": labels}
