"""Generates speech tokens with a key-value cache and repetition-aware sampling (RAS)."""

import inspect
import math
from collections.abc import Sequence

import torch
from transformers import DynamicCache

from modeling.cosyvoice.config import CosyVoiceConfig, Sampling
from modeling.cosyvoice.layout import lay_out, pack
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.devices import on_device


def sample_token(logits: torch.Tensor, history: Sequence[int], sampling: Sampling, generator: torch.Generator) -> int:
    """Draws from the nucleus. A token that was just used is drawn again, from all the others."""
    probabilities = logits.softmax(-1)
    likeliest, candidates = probabilities.topk(min(sampling.top_k, len(probabilities)))
    mass_before = likeliest.cumsum(0) - likeliest
    nucleus = torch.where(mass_before < sampling.top_p, likeliest, 0.0)
    token = int(candidates[torch.multinomial(nucleus, 1, generator=generator)])
    recent = list(history[-sampling.win_size :]) if sampling.win_size else []
    if recent.count(token) >= max(sampling.win_size * sampling.tau_r, 1):
        others = logits.index_fill(0, torch.tensor(token), -math.inf)
        token = int(torch.multinomial(others.softmax(-1), 1, generator=generator))
    return token


def length_limits(config: CosyVoiceConfig, text: Sequence[int]) -> tuple[int, int]:
    """The least and the most speech tokens for `text`."""
    least_ratio, most_ratio = config.speech_per_text_token
    return int(least_ratio * len(text)), int(most_ratio * len(text))


@torch.no_grad()
def generate(
    model: CosyVoiceLM,
    text: Sequence[int],
    generator: torch.Generator,
    prompt_text: Sequence[int] = (),
    prompt_speech: Sequence[int] = (),
    max_tokens: int | None = None,
) -> list[int]:
    """The speech tokens of `text`, continuing the voice of the prompt if there is one."""
    config = model.config
    device = model.llm_decoder.weight.device
    least, most = length_limits(config, text)
    prefix = pack([lay_out([*prompt_text, *text], prompt_speech, False, config)])
    inputs = model.embed(on_device(prefix, device))
    # transformers renamed this argument within the versions that we support.
    cache_argument = "cache" if "cache" in inspect.signature(model.backbone.forward).parameters else "past_key_values"
    cache = {cache_argument: DynamicCache(config=model.backbone.config)}

    tokens: list[int] = []
    while len(tokens) < min(most, max_tokens or most):
        hidden = model.backbone(inputs_embeds=inputs, use_cache=True, **cache).last_hidden_state
        logits = model.llm_decoder(hidden[0, -1]).float().cpu()
        if len(tokens) < least:
            logits[config.end_token] = -math.inf
        if not tokens:
            logits[config.end_token :] = -math.inf  # There must be at least one token.
        token = sample_token(logits, tokens, config.sampling, generator)
        if token >= config.speech_token_size:
            break
        tokens.append(token)
        inputs = model.speech_embedding(torch.tensor([[token]], device=device))
    return tokens
