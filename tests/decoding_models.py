"""Tiny models and prompts for the tests of sampling."""

import peft
import torch

from tests.tiny_llms import make_model

PROMPTS = [list(range(10, 22)), [40], [7, 8, 9], [99, 5]]


def decoding_model(architecture="llama", **changes):
    model = make_model(architecture, **changes).eval()
    if architecture not in ("gemma2", "bloom"):
        model.set_attn_implementation("sdpa")
    return model


def with_adapter(model, config=None):
    config = config or peft.LoraConfig(r=2, target_modules="all-linear")
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model
