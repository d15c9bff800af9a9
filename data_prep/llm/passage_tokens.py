"""Tokenizes a passage, and turns its trained ranges of characters into ranges of tokens."""

import bisect
import json
import os
import unicodedata
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from data_prep.llm.chat.template import Passage
from data_prep.llm.word_tokens import WordTokens, keeps_words_apart

Ranges = list[tuple[int, int]]


class PassageTokenizer:
    """A token is trained if any of its characters is. The first token never is, since nothing predicts it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._byte_counts = None
        self._words = None
        if tokenizer.is_fast and spells_out_bytes(tokenizer.backend_tokenizer):
            backend = tokenizer.backend_tokenizer
            self._byte_counts = _ByteCounts(backend)
            if keeps_words_apart(backend, _steps(backend.pre_tokenizer, "pretokenizers")):
                self._words = WordTokens(backend)

    def __call__(self, passage: Passage) -> tuple[np.ndarray, Ranges]:
        if not self._tokenizer.is_fast:
            ids, trained = self._by_prefixes(passage)
        elif not passage.trained:
            ids, trained = self._ids_alone(passage.text), []
        else:
            ids, trained = self._by_byte_counts(passage) or self._by_offsets(passage)
        return ids, [(max(1, first), last) for first, last in trained]

    def _ids_alone(self, text: str) -> np.ndarray:
        if self._words is not None:
            return self._words.ids(text)
        # A tokenizer spends a third of its time on offsets, which this call leaves out.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def _by_byte_counts(self, passage: Passage) -> tuple[np.ndarray, Ranges] | None:
        """None unless the tokens are exactly the text's bytes, in which case their sizes say where each one lies."""
        text = passage.text
        if self._byte_counts is None or not unicodedata.is_normalized("NFC", text):
            return None
        ids = self._ids_alone(text)
        ends = self._byte_counts(ids).cumsum()  # of each token, in bytes
        if len(ids) == 0 or ends[-1] != len(text.encode()):  # The vocabulary lacks one of the bytes, say.
            return None
        trained = []
        for start, end in passage.trained:
            first = int(ends.searchsorted(len(text[:start].encode()), "right"))
            last = int(ends.searchsorted(len(text[:end].encode()))) + 1 if end else 0
            trained.append((first, last))
        return ids, trained

    def _by_offsets(self, passage: Passage) -> tuple[np.ndarray, Ranges]:
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch([passage.text], add_special_tokens=False)

        def start_of(token: int) -> int:
            return encoding.token_to_chars(token)[0]

        def end_of(token: int) -> int:
            start, end = encoding.token_to_chars(token)
            return max(end, start + 1)  # Some tokenizers give white space an empty range.

        tokens = range(len(encoding))
        trained = []
        for start, end in passage.trained:
            first = bisect.bisect_right(tokens, start, key=end_of)
            last = bisect.bisect_left(tokens, end, key=start_of)
            trained.append((first, last))
        return np.array(encoding.ids, np.int32), trained

    def _by_prefixes(self, passage: Passage) -> tuple[np.ndarray, Ranges]:
        """For a tokenizer that is written in Python, and has no offsets."""
        ids = self._tokenizer.encode(passage.text, add_special_tokens=False)

        def tokens_before(character: int) -> int:
            prefix = self._tokenizer.encode(passage.text[:character], add_special_tokens=False)
            return len(os.path.commonprefix([prefix, ids]))  # noqa: RUF071 (these are not paths)

        return np.array(ids, np.int32), [(tokens_before(start), tokens_before(end)) for start, end in passage.trained]


class _ByteCounts:
    """The size of each token. It is filled in as tokens turn up, since a large vocabulary would delay a small job."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._by_id = np.zeros(0, np.int64)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        try:
            counts = self._by_id.take(ids)
        except IndexError:
            self._by_id = np.pad(self._by_id, (0, int(ids.max()) + 1))
            counts = self._by_id.take(ids)
        if counts.all():
            return counts
        for token_id in set(ids[counts == 0].tolist()):
            if token_id in self._added:
                self._by_id[token_id] = len(self._added[token_id].content.encode())
            else:  # Each of its characters stands for a byte.
                self._by_id[token_id] = len(self._tokenizer.id_to_token(token_id) or "")
        return self._by_id.take(ids)


def spells_out_bytes(tokenizer: Tokenizer) -> bool:
    """Whether this is a byte-level BPE that adds nothing to a text, as GPT-2's, Llama 3's and Qwen's are."""
    model = tokenizer.model
    if not isinstance(model, BPE) or model.unk_token or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    if any(token.lstrip or token.rstrip for token in tokenizer.get_added_tokens_decoder().values()):
        return False
    if any(step["type"] != "NFC" for step in _steps(tokenizer.normalizer, "normalizers")):
        return False
    if any(step.get("trim_offsets") for step in _steps(tokenizer.post_processor, "processors")):
        return False  # Its tokens' offsets leave out their spaces, and stored runs were labelled by those.
    steps = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    rewriting = [step for step in steps if step["type"] not in ("Split", "Digits")]
    return [step["type"] for step in rewriting] == ["ByteLevel"] and not rewriting[0]["add_prefix_space"]


def _steps(part: Any, members: str) -> list[dict[str, Any]]:
    """A part of a tokenizer as JSON. It may be a sequence, which lists its steps under the key `members`."""
    if part is None:
        return []
    try:
        described = json.loads(part.__getstate__())
    except Exception:  # A part that is written in Python has no JSON, and the library raises a bare `Exception`.
        return [{"type": "custom"}]
    return described.get(members, [described])
