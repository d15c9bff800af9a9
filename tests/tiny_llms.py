"""Tiny random language models and tokenizers, made on the spot."""

import json

import peft
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WINDOW = 6
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1, **_LLAMA}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": {
        **_LLAMA,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "mistral": {**_LLAMA, "sliding_window": WINDOW},
    "gemma2": {
        **_LLAMA,
        "head_dim": 8,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gpt2": {**_NO_DROPOUT, "n_positions": 256},
    "cohere": {**_LLAMA, "logit_scale": 0.3},
    "phi": {"intermediate_size": 48},  # its head has a bias
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
    "bloom": {},  # positions by ALiBi
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
    "phimoe": {**_EXPERTS, "num_local_experts": 4, "sliding_window": WINDOW},  # only its mask knows of the window
    "gpt_neox": {"intermediate_size": 48},  # its head is stored under another name
    "deepseek_v3": {  # a dense block comes before the experts, whose router has a buffer that stays in fp32
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


def make_tokenizer(template=CHATML, adds_bos=False):
    """Byte-level BPE with a few merges. Its padding token is its end token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["user", "assistant", "system", "the train leaves at noon\n\n"], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def make_model(architecture="llama", seed=0, **changes):
    settings = {"vocab_size": 290, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None, **_SHAPE}
    config = AutoConfig.for_model(architecture, **{**settings, **ARCHITECTURES[architecture], **changes})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            torch.nn.init.normal_(buffer, std=0.2)
    return model


def save_model(folder, architecture="llama", template=CHATML, **changes):
    make_model(architecture, **changes).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


_VISION_TOKENS = {"image_token_id": 287, "video_token_id": 288, "vision_start_token_id": 286}
_TEXT = {"vocab_size": 290, "bos_token_id": 0, "eos_token_id": 2, "head_dim": 8, **_SHAPE, **_LLAMA}
WITH_VISION = {
    "gemma3": {
        "text_config": {**_TEXT, "sliding_window": WINDOW},
        "vision_config": {**_SHAPE, "intermediate_size": 16, "image_size": 16, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": 287,
    },
    "qwen3_5": {
        "text_config": {
            **_TEXT,
            "layer_types": ["linear_attention", "full_attention"],
            **{f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")},
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 1.0,
                "mrope_section": [2, 1, 1],
            },
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "patch_size": 4,
            "num_position_embeddings": 16,
        },
        **_VISION_TOKENS,
    },
}


def save_model_with_vision(folder, architecture):
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(architecture, **WITH_VISION[architecture])
    ).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def uneven_chats():
    """Very uneven lengths, and every third row has two answers."""
    rounds = [
        (f"track {size}?" + " well" * (size % 4), "the train leaves " * size) for size in (30, 1, 2, 14, *range(3, 10))
    ]
    return [{"messages": chat(*pair, *(("and?", "at noon") * (index % 3 == 0)))} for index, pair in enumerate(rounds)]


def padded_batch(tokenizer, rows):
    """Inputs and labels for transformers' own loss under CHATML, worked out turn by turn without the project."""
    sequences = []
    for row in rows:
        pairs = []
        for index, turn in enumerate(row["messages"]):
            header = tokenizer.encode(("\n" if index else "") + f"<|im_start|>{turn['role']}\n")
            body = tokenizer.encode(f"{turn['content']}<|im_end|>")
            pairs += [(token, -100) for token in header]
            pairs += [(token, token if turn["role"] == "assistant" else -100) for token in body]
        sequences.append(torch.tensor([(*pair, 1) for pair in pairs]))
    table = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    mask = table[..., 2]
    return {"input_ids": table[..., 0], "attention_mask": mask, "labels": table[..., 1].masked_fill(mask == 0, -100)}


def reload(final):
    is_adapter = (final / "adapter_config.json").exists()
    return (peft.AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(final).eval()
