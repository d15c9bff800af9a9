"""What the doctor runs: CosyVoice2 and a language model of its width, with random weights on made-up rows."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from data_prep.cosyvoice.collator import Collator
from inference.cosyvoice.decoding import Request, generate_many
from llm_training.generation.compiled_decoding import GROUPED_SDPA, CompiledCall
from llm_training.generation.dynamic_cache import Sampling
from llm_training.generation.static_cache import sample_with_static_cache
from llm_training.probe import choose_forward
from modeling.cosyvoice.config import OFFICIAL_CODES, CosyVoiceConfig
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.devices import on_device
from modeling.llm.forward import pack
from training.task import Batch, Split, Sums, Task

Shape = dict[str, int]
Work = Callable[[], int]
"""It returns the number of its tokens."""

SMALL: Shape = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_SPEECH_TOKENS_OF_ROWS = (60, 150, 240, 110)  # clips of 2 to 10 seconds
_TEXT_TOKENS = 20
_DECODED_ROWS = 4
_DECODED_TOKENS = 48


def speech_task(shape: Shape, tokens: int, compiles: bool = False) -> Task:
    """Its examples are one step of about that many tokens."""
    config = CosyVoiceConfig(dict(shape))
    chance = np.random.default_rng(0)
    rows: list[dict[str, Any]] = []
    lengths: list[int] = []
    for speech_tokens in itertools.cycle(_SPEECH_TOKENS_OF_ROWS):
        if sum(lengths) >= tokens:
            break
        text = chance.integers(shape["vocab_size"], size=_TEXT_TOKENS).tolist()
        rows.append(
            {"text_tokens": text, "speech_tokens": chance.integers(OFFICIAL_CODES, size=speech_tokens).tolist()}
        )
        lengths.append(_TEXT_TOKENS + speech_tokens + 2)  # with the two markers

    def build_model() -> CosyVoiceLM:
        model = CosyVoiceLM(config)
        model.compiles_softmax = compiles
        return model

    with torch.device("meta"):
        skeleton = CosyVoiceLM(config)
    return Task(
        train=Split(rows, np.array(lengths), fingerprint=""),
        eval=None,
        data_report={},
        collate=Collator(config, bistream_prob=0),
        build_model=build_model,
        compute_loss=_cross_entropy,
        export=lambda _weights, _folder: None,
        blocks=lambda model: model.backbone.layers,
        flops=skeleton.count_flops(),
    )


def _cross_entropy(model: CosyVoiceLM, batch: Batch) -> Sums:
    return {"loss": -model.score(batch).log_probs.sum()}


def speaking(shape: Shape, device: torch.device) -> Work:
    """Speech tokens for a few texts, which a CUDA graph speeds up."""
    torch.manual_seed(0)
    with device:
        model = CosyVoiceLM(CosyVoiceConfig(dict(shape))).eval()

    def speak() -> int:
        request = Request(range(_DECODED_TOKENS), torch.Generator(), max_tokens=_DECODED_TOKENS)
        requests = [replace(request, generator=torch.Generator().manual_seed(row)) for row in range(_DECODED_ROWS)]
        return sum(map(len, generate_many(model, requests)))

    return speak


def scoring_text(shape: Shape, device: torch.device, dtype: torch.dtype) -> Work:
    """Rows of uneven length, which are packed or else padded."""
    model = _language_model(shape, device, dtype)
    forward, attention = choose_forward(model, None)
    model.set_attn_implementation(attention)
    rows = [np.random.default_rng(length).integers(shape["vocab_size"], size=length) for length in range(40, 200, 20)]
    batch = on_device(pack(rows, [np.ones(len(row), dtype=bool) for row in rows]), device)

    @torch.no_grad()
    def score() -> int:
        forward.states(model, batch)
        return len(batch["tokens"])

    return score


def rolling_out(shape: Shape, device: torch.device, dtype: torch.dtype) -> Work:
    """Completions as GRPO samples them in a run that compiles."""
    model = _language_model(shape, device, dtype)
    model.config._attn_implementation = GROUPED_SDPA
    sampling = Sampling(_DECODED_TOKENS, end_tokens=[shape["vocab_size"]], top_k=50)
    draws = sampling.draws(_DECODED_ROWS, device)
    sample = partial(sample_with_static_cache, in_cuda_graph=False, compiled=CompiledCall())
    return lambda: sum(map(len, sample(model, [[1, 2, 3], [4, 5]], sampling, draws)))


def _language_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> Any:
    """With two layers, since compiled decoding traces each layer, and 24 would take a minute."""
    torch.manual_seed(0)
    with device:
        model = Qwen2ForCausalLM(Qwen2Config(**{**shape, "num_hidden_layers": 2}, tie_word_embeddings=True))
    return model.to(dtype).eval()
