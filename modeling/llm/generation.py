"""Continues a prompt with a trained model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from modeling.devices import on_device, without_cudnn_attention
from trainyard.errors import UserError


@without_cudnn_attention()
def continue_tokens(
    model: Any,
    prompt: Sequence[int],
    end_tokens: list[int],
    most: int,
    temperature: float,
    top_p: float,
    streamer: Any,
    image_inputs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The new tokens, with the end token if the model wrote one. A temperature of 0 takes the likeliest each time."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(prompt) + most
    if len(prompt) >= context:
        raise UserError(f"the prompt has {len(prompt)} tokens, and the model's context holds {context}")
    tokens = torch.tensor([prompt], device=model.device)
    sampling = {"temperature": temperature, "top_p": top_p} if temperature else {"temperature": 1.0, "top_p": 1.0}
    output = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=min(most, context - len(prompt)),
        do_sample=temperature > 0,
        eos_token_id=end_tokens,
        pad_token_id=end_tokens[0],
        streamer=streamer,
        **sampling,
        **on_device(dict(image_inputs or {}), model.device),
    )
    return output[0, len(prompt) :].tolist()
