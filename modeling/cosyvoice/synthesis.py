"""Turns a text of any length into speech tokens."""

import re
import textwrap
from collections.abc import Callable, Sequence

import torch
from tokenizers import Tokenizer

from modeling.cosyvoice.decoding import generate, length_limits
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.cosyvoice.text_tokenizer import encode_text

_TOKENS_PER_PIECE = 80
_END_OF_PROMPT = "<|endofprompt|>"
_AFTER_A_SENTENCE = re.compile(r"""(?<=[.!?;])(?=\s)|(?<=[.!?]["'])(?=\s)|(?<=[\u3002\uff01\uff1f\uff1b\u0964\n])""")
_LONGEST_SENTENCE = 400  # characters


def split_into_pieces(text: str, tokenizer: Tokenizer) -> list[str]:
    """Joins whole sentences while they stay about as short as the utterances that models learn from."""
    pieces = [""]
    sentences = _AFTER_A_SENTENCE.split(text)
    for sentence in (
        part for whole in sentences for part in textwrap.wrap(whole, _LONGEST_SENTENCE, drop_whitespace=False)
    ):
        if pieces[-1].strip() and len(encode_text(tokenizer, pieces[-1] + sentence)) > _TOKENS_PER_PIECE:
            pieces.append("")
        pieces[-1] += sentence
    return [" ".join(piece.split()) for piece in pieces if piece.strip()]


def speak(
    model: CosyVoiceLM,
    tokenizer: Tokenizer,
    text: str,
    seed: int,
    prompt_text: str = "",
    prompt_speech: Sequence[int] = (),
    on_cut_off: Callable[[str], None] | None = None,
) -> list[int]:
    """An instruction before <|endofprompt|> applies to every piece, and is not itself spoken.

    `on_cut_off` gets each piece whose speech ran into the length limit.
    """
    instruction, mark, spoken = text.rpartition(_END_OF_PROMPT)
    prompt = encode_text(tokenizer, instruction + mark + prompt_text)
    generator = torch.Generator().manual_seed(seed)
    tokens: list[int] = []
    for piece in split_into_pieces(spoken, tokenizer):
        encoded = encode_text(tokenizer, piece)
        speech = generate(model, encoded, generator, prompt, prompt_speech)
        if on_cut_off and len(speech) == length_limits(model.config, encoded)[1]:
            on_cut_off(piece)
        tokens += speech
    return tokens
