"""Turns a text of any length into speech tokens."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer

from inference.cosyvoice.decoding import Request, generate_many, length_limits, stream_tokens
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.cosyvoice.speakers import Voice
from modeling.cosyvoice.text_tokenizer import COSYVOICE3_PREAMBLE, END_OF_PROMPT, encode_text, split_instruction

_TOKENS_PER_PIECE = 80
_COSYVOICE3_SILENCES = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323})
_LONGEST_SILENCE = 5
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


def with_instruction(text: str, instruction: str, version: int) -> str:
    """The text as the model reads it with an instruction, such as "Speak slowly.", in front."""
    instruction = instruction.strip().removesuffix(END_OF_PROMPT)
    if not instruction:
        return text
    if version == 3 and not instruction.startswith(COSYVOICE3_PREAMBLE):
        instruction = f"{COSYVOICE3_PREAMBLE} {instruction}"
    return instruction + END_OF_PROMPT + text


def without_long_silences(tokens: Iterable[int]) -> Iterator[int]:
    """CosyVoice3's language model tends to dwell on a pause."""
    silent_for = 0
    for token in tokens:
        silent_for = silent_for + 1 if token in _COSYVOICE3_SILENCES else 0
        if silent_for <= _LONGEST_SILENCE:
            yield token


@dataclass
class TokenWriter:
    """A long text is spoken piece by piece. An instruction before <|endofprompt|> applies to every piece."""

    model: CosyVoiceLM
    tokenizer: Tokenizer
    cuda_graph: bool = True
    on_cut_off: Callable[[str], None] | None = None
    """Gets each piece whose speech ran into the length limit."""

    def write(self, texts: Sequence[str], voice: Voice, seed: int) -> list[list[list[int]]]:
        """For each text, the speech tokens of each piece. The texts run as one batch."""
        plans = [self._requests(text, voice, seed) for text in texts]
        written: list[list[list[int]]] = [[] for _ in texts]
        # The pieces of a text draw from one generator in turn, so a batch takes one piece of each text.
        for turn in range(max(map(len, plans))):
            rows = [row for row, plan in enumerate(plans) if turn < len(plan)]
            requests = [plans[row][turn] for row in rows]
            made = generate_many(self.model, requests, self.cuda_graph)
            for row, request, tokens in zip(rows, requests, made, strict=True):
                written[row].append(list(self._finished(request, tokens)))
        return written

    def stream(self, text: str, voice: Voice, seed: int) -> Iterator[Iterator[int]]:
        """The same tokens as `write` gives, each as soon as it is drawn. Use a piece up before taking the next."""
        for request in self._requests(text, voice, seed):
            yield self._finished(request, (token for _, token in stream_tokens(self.model, [request], self.cuda_graph)))

    def _requests(self, text: str, voice: Voice, seed: int) -> list[Request]:
        instruction, spoken = split_instruction(text)
        if instruction:  # It takes the prompt's place. The flow still gets the voice.
            prompt_text = encode_text(self.tokenizer, instruction)
            prompt_speech: Sequence[int] = ()
        else:
            prompt_text = list(voice.transcript)
            prompt_speech = voice.speech
        if self.model.config.version == 3 and self.tokenizer.token_to_id(END_OF_PROMPT) not in prompt_text:
            prompt_text = encode_text(self.tokenizer, COSYVOICE3_PREAMBLE + END_OF_PROMPT) + prompt_text
        generator = torch.Generator().manual_seed(seed)
        pieces = [encode_text(self.tokenizer, piece) for piece in split_into_pieces(spoken, self.tokenizer)]
        return [Request(piece, generator, prompt_text, prompt_speech) for piece in pieces]

    def _finished(self, request: Request, tokens: Iterable[int]) -> Iterator[int]:
        watched = self._watch_for_a_cut(request, tokens)
        return without_long_silences(watched) if self.model.config.version == 3 else watched

    def _watch_for_a_cut(self, request: Request, tokens: Iterable[int]) -> Iterator[int]:
        _, most = length_limits(self.model.config, request.text)
        for count, token in enumerate(tokens, 1):
            if count == most and self.on_cut_off:
                self.on_cut_off(self.tokenizer.decode(list(request.text), skip_special_tokens=False))
            yield token


def speak(model: CosyVoiceLM, tokenizer: Tokenizer, text: str, seed: int) -> list[int]:
    """All the speech tokens of one text, without a prompt."""
    (pieces,) = TokenWriter(model, tokenizer).write([text], Voice(), seed)
    return [token for piece in pieces for token in piece]
