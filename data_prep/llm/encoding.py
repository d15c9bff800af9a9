"""Turns examples into token rows, with the ranges that are trained."""

import bisect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from data_prep.llm.columns import Purpose
from data_prep.llm.shapes import Example
from data_prep.rows import LeftOut
from modeling.llm.template import ChatTemplate, LossScale, Passage, UnfitConversation, added_bos

Item = TypeVar("Item")
Truncation = Literal["delete", "right", "left"]
MAX_PIECE_CHARACTERS = 2**20  # a tokenizer needs some hundred bytes for each one
MAX_CONVERSATION_CHARACTERS = 2**22


@dataclass
class TokenRow:
    tokens: np.ndarray
    trained: list[tuple[int, int]]
    rival: "TokenRow | None" = None
    """The rejected side of a pair."""
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass
class Encoded:
    place: str
    rows: list[TokenRow] = field(default_factory=list)
    cut: str | None = None
    trains_empty_thought: bool = False


@dataclass
class Encoding:
    """How text becomes rows."""

    purpose: Purpose = "text"
    max_length: int = 4096
    truncation: Truncation = "delete"
    loss_scale: LossScale = "default"
    embeddings: int = 2**31


class Encoder:
    def __init__(self, tokenizer: Any, template: ChatTemplate, settings: Encoding) -> None:
        self._tokenizer, self._template, self._settings = tokenizer, template, settings
        self._max_length = settings.max_length
        self._bos = [tokenizer.bos_token_id] if added_bos(tokenizer) else []

    def __call__(self, examples: Sequence[tuple[str, Example]]) -> list[Encoded | LeftOut]:
        """Many at a time, because the tokenizer only lets other threads run during a batch."""
        rendered = [self._render(place, example) for place, example in examples]
        texts = [passage.text for passages in rendered if isinstance(passages, list) for passage in passages]
        tokenized = self._tokenize(texts)
        results: list[Encoded | LeftOut] = []
        for (place, example), passages in zip(examples, rendered, strict=True):
            if isinstance(passages, LeftOut):
                results.append(passages)
                continue
            rows = [self._token_row(passage, *next(tokenized)) for passage in passages]
            highest = max((int(row.tokens.max(initial=0)) for row in rows), default=0)
            if highest >= self._settings.embeddings:
                token = self._tokenizer.convert_ids_to_tokens(highest)
                results.append(LeftOut(place, f"the model has no embedding for the token {token}"))
                continue
            result = self._finish(place, example, rows)
            if isinstance(result, Encoded):
                result.trains_empty_thought = any(passage.trains_empty_thought for passage in passages)
            results.append(result)
        return results

    def _render(self, place: str, example: Example) -> list[Passage] | LeftOut:
        is_document = example.text and not example.answers
        if example.characters > MAX_CONVERSATION_CHARACTERS and not is_document:
            return LeftOut(place, f"the conversation has over {MAX_CONVERSATION_CHARACTERS:,} characters")
        try:
            return self._passages(example)
        except UnfitConversation as error:
            return LeftOut(place, str(error))

    def _passages(self, example: Example) -> list[Passage]:
        if example.text:
            return [Passage(piece, []) for piece in _pieces(example.text)]
        return self._template.passages(example.messages, example.tools, self._settings.loss_scale)

    def _finish(self, place: str, example: Example, rows: list[TokenRow]) -> Encoded | LeftOut:
        return Encoded(place, self._windows(rows)) if example.text else self._fit(place, rows)

    def _tokenize(self, texts: list[str]) -> Iterator[tuple[list[int], Any]]:
        """Token ids, with their offsets where the tokenizer has them."""
        for batch in in_batches(texts, len):
            if self._tokenizer.is_fast:
                encodings = self._tokenizer.backend_tokenizer.encode_batch(batch, add_special_tokens=False)
                yield from ((encoding.ids, encoding) for encoding in encodings)
            else:
                yield from ((self._tokenizer.encode(text, add_special_tokens=False), None) for text in batch)

    def _token_row(self, passage: Passage, ids: list[int], offsets: Any) -> TokenRow:
        """A token is trained if any of its characters is."""

        def start_of(token: int) -> int:
            return offsets.token_to_chars(token)[0]

        def end_of(token: int) -> int:
            start, end = offsets.token_to_chars(token)
            return max(end, start + 1)  # some tokenizers give white space an empty range

        def shared_with(characters: int) -> int:
            head = self._tokenizer.encode(passage.text[:characters], add_special_tokens=False)
            return len(os.path.commonprefix([head, ids]))  # noqa: RUF071 (these are not paths)

        trained, tokens = [], range(len(ids))
        for start, end in passage.trained:
            first = bisect.bisect_right(tokens, start, key=end_of) if offsets else shared_with(start)
            trained.append(
                (max(1, first), bisect.bisect_left(tokens, end, key=start_of) if offsets else shared_with(end))
            )
        return TokenRow(np.array(ids, dtype=np.int32), trained)

    def _framed(self, tokens: np.ndarray) -> np.ndarray:
        """Plain text, with one BOS and one end token."""
        bos, eos = self._bos, [self._tokenizer.eos_token_id]
        head, tail = ([] if list(tokens[:1]) == bos else bos), ([] if list(tokens[-1:]) == eos else eos)
        return np.concatenate([head, tokens, tail]).astype(np.int32)

    def _windows(self, pieces: list[TokenRow]) -> list[TokenRow]:
        """Each window opens with the last token of the one before, so that every token is a target exactly once."""
        tokens, bos = self._framed(np.concatenate([piece.tokens for piece in pieces])), self._bos
        windows, start = [], 1
        while start < len(tokens):
            lead = [*(bos if start > 1 else []), tokens[start - 1]]
            window = np.concatenate([lead, tokens[start : start + self._max_length - len(lead)]]).astype(np.int32)
            windows.append(TokenRow(window, [(len(lead), len(window))]))
            start += len(window) - len(lead)
        return windows

    def _fit(self, place: str, rows: list[TokenRow]) -> Encoded | LeftOut:
        longest = max((len(row.tokens) for row in rows), default=0)
        if longest <= self._max_length:
            return Encoded(place, rows)
        too_long = self._too_long(longest)
        if self._settings.truncation == "delete":
            return LeftOut(place, too_long, malformed=False)
        if rows := [row for row in map(self._cut, rows) if row.trained]:
            return Encoded(place, rows, f"{too_long}; cut on the {self._settings.truncation}")
        return LeftOut(place, f"{too_long}, and no trained token is left after the cut", malformed=False)

    def _too_long(self, length: int) -> str:
        return f"{length} tokens, over --max_length {self._max_length}"

    def _cut(self, row: TokenRow) -> TokenRow:
        if len(row.tokens) <= self._max_length:
            return row
        if self._settings.truncation == "right":
            trained = [(start, min(end, self._max_length)) for start, end in row.trained if start < self._max_length]
            return TokenRow(row.tokens[: trained[-1][1] if trained else 0], trained)
        return self._without_opening(row, len(row.tokens) - self._max_length)

    def _without_opening(self, row: TokenRow, dropped: int) -> TokenRow:
        kept = len(self._bos)
        trained = [(max(1, start - dropped), end - dropped) for start, end in row.trained if end - dropped > 1]
        return TokenRow(np.concatenate([row.tokens[:kept], row.tokens[dropped + kept :]]), trained)


def _pieces(text: str) -> Iterator[str]:
    """A very long document is tokenized in pieces, cut where a token starts anyway."""
    start = 0
    while len(text) - start > MAX_PIECE_CHARACTERS:
        limit = start + MAX_PIECE_CHARACTERS
        end = max(text.rfind(". ", start, limit), text.rfind(", ", start, limit)) + 1 or limit
        yield text[start:end]
        start = end
    yield text[start:]


def in_batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of a bounded number of characters."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item) + 200) >= MAX_PIECE_CHARACTERS // 4:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
