"""Generates speech tokens with a key-value cache and repetition-aware sampling (RAS)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from inference.cosyvoice.cached_decoder import CachedDecoder
from modeling.cosyvoice.config import CosyVoiceConfig, Sampling
from modeling.cosyvoice.layout import lay_out
from modeling.cosyvoice.model import CosyVoiceLM


@dataclass
class Request:
    """One text to speak. Each has its own generator, so its tokens do not depend on the other texts of a batch."""

    text: Sequence[int]
    generator: torch.Generator
    prompt_text: Sequence[int] = ()
    """An instruction, the transcript of the prompt, or both."""
    prompt_speech: Sequence[int] = ()
    max_tokens: int | None = None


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


def _forbid_an_early_end(logits: torch.Tensor, made: int, least: int, config: CosyVoiceConfig) -> None:
    """Every id past the codes ends the speech, and there must be at least one token."""
    if made == 0 or (made < least and config.version == 3):
        logits[config.speech_token_size :] = -math.inf
    elif made < least:
        logits[config.end_token] = -math.inf


@torch.no_grad()
def stream_tokens(
    model: CosyVoiceLM, requests: Sequence[Request], cuda_graph: bool = True
) -> Iterator[tuple[int, int]]:
    """Gives each speech token as soon as it is drawn, after the position of its request."""
    config = model.config
    limits = [length_limits(config, request.text) for request in requests]
    longest = [min(most, request.max_tokens or most) for request, (_, most) in zip(requests, limits, strict=True)]
    prefixes = [lay_out([*each.prompt_text, *each.text], each.prompt_speech, False, config) for each in requests]
    decoder = CachedDecoder(model, prefixes, max(longest), cuda_graph)

    made: list[list[int]] = [[] for _ in requests]
    speaking = [row for row, most in enumerate(longest) if most > 0]
    while speaking:
        logits = decoder.logits.to("cpu", copy=True)
        for row in list(speaking):
            _forbid_an_early_end(logits[row], len(made[row]), limits[row][0], config)
            token = sample_token(logits[row], made[row], config.sampling, requests[row].generator)
            is_speech = token < config.speech_token_size
            if is_speech:
                made[row].append(token)
                yield row, token
            if not is_speech or len(made[row]) == longest[row]:
                speaking.remove(row)
        if speaking:
            decoder.advance([tokens[-1] if tokens else 0 for tokens in made])


def generate_many(model: CosyVoiceLM, requests: Sequence[Request], cuda_graph: bool = True) -> list[list[int]]:
    made: list[list[int]] = [[] for _ in requests]
    for row, token in stream_tokens(model, requests, cuda_graph):
        made[row].append(token)
    return made


def generate(
    model: CosyVoiceLM,
    text: Sequence[int],
    generator: torch.Generator,
    prompt_text: Sequence[int] = (),
    prompt_speech: Sequence[int] = (),
    max_tokens: int | None = None,
) -> list[int]:
    """The speech tokens of `text`, continuing the voice of the prompt if there is one."""
    return generate_many(model, [Request(text, generator, prompt_text, prompt_speech, max_tokens)])[0]
