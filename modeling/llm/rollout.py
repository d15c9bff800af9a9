"""Samples completions for a batch of prompts, with a key-value cache."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from modeling.llm.forward import without_peft


@dataclass
class Sampling:
    max_tokens: int
    end_tokens: list[int]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


@torch.no_grad()
def sample_completions(
    model: Any,
    prompts: Sequence[Sequence[int]],
    copies: int,
    sampling: Sampling,
    anyone_goes_on: Callable[[bool], bool] = bool,
) -> list[list[int]]:
    """`copies` for each prompt in turn, with their end token if they reached one.

    A prompt is read once for all its copies, and finished rows leave the batch. Where ranks must call the model equally
    often, `anyone_goes_on` asks them all, and one that has finished keeps a row running for nothing.
    """
    device = next(model.buffers(), next(model.parameters())).device
    accepted = inspect.signature(without_peft(model).forward).parameters
    cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
    warpers = LogitsProcessorList([TopKLogitsWarper(sampling.top_k)] if sampling.top_k else [])
    warpers += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    rows = [torch.tensor(prompt, device=device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")

    completions: list[list[int]] = [[] for _ in range(len(prompts) * copies)]
    running, cache = list(range(len(completions))), None
    for length in range(1, sampling.max_tokens + 1):
        extras = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :], "logits_to_keep": 1}
        extras = {name: value for name, value in extras.items() if name in accepted}
        output = model(input_ids=tokens, attention_mask=mask, use_cache=True, **{cache_name: cache}, **extras)
        cache = output[cache_name]
        sources = torch.arange(len(tokens), device=device).repeat_interleave(copies if length == 1 else 1)
        # A model that has diverged still gets an answer here, so that the step can name the cause.
        logits = warpers(None, output.logits[sources, -1].float().nan_to_num(0, 1e4, -1e4) / sampling.temperature)
        tokens = torch.multinomial(logits.softmax(-1), 1)
        kept = []
        for index, (completion, token) in enumerate(zip(running, tokens[:, 0].tolist(), strict=False)):
            completions[completion].append(token)
            if token not in sampling.end_tokens:
                kept.append(index)
        running = [running[index] for index in kept]
        if length == sampling.max_tokens or not anyone_goes_on(bool(running)):
            break
        tokens, sources = tokens[kept or [0]], sources[kept or [0]]
        if length == 1 or len(sources) < len(mask):
            cache.reorder_cache(sources)
        mask = torch.nn.functional.pad(mask[sources], (0, 1), value=1)
    return completions
