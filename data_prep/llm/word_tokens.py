"""Tokenizes each distinct word once, for the tokenizers whose tokens provably never reach across a word's end."""

import itertools
import re
import unicodedata
from typing import Any

import numpy as np
from tokenizers import Tokenizer

_WORD = re.compile(r" ?[^ ]*(?:(?<=\s) [^ ]*)*")
"""It ends before a space that follows something other than white space."""
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_KNOWN_PATTERNS = (
    rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
)
"""Llama 3's and Qwen's. Like GPT-2's, they take a space only at the start of a match or after other white space."""
_MOST_KEPT_CHARACTERS = 2**21  # in words of ordinary length, about 30 MB


class ByteCounts:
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


class WordTokens:
    """Remembers the tokens of each word. A look-up costs a small part of what the tokenizer spends on a word."""

    def __init__(self, tokenizer: Tokenizer, byte_counts: ByteCounts) -> None:
        self._tokenizer = tokenizer
        self._byte_counts = byte_counts
        self._known: dict[str, bytes] = {}  # the ids, as int32
        self._characters_kept = 0

    def ids(self, text: str) -> np.ndarray | None:
        """None if the tokens of its new words are not exactly their bytes."""
        if self._characters_kept > _MOST_KEPT_CHARACTERS:
            self._known = {}
            self._characters_kept = 0
        known = self._known
        words = _WORD.findall(text)[:-1]  # the last match is empty
        new_words = list(dict.fromkeys(itertools.filterfalse(known.__contains__, words)))
        if new_words and not self._learn(new_words, known):
            return None
        return np.frombuffer(b"".join(map(known.__getitem__, words)), np.int32)

    def _learn(self, words: list[str], known: dict[str, bytes]) -> bool:
        """Joined in their order, they are the same words. One call for all is much quicker than one for each."""
        text = "".join(words)
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        token_ends = self._byte_counts(ids).cumsum()
        word_ends = list(itertools.accumulate(len(word.encode()) for word in words))
        if len(ids) == 0 or token_ends[-1] != word_ends[-1] or not unicodedata.is_normalized("NFC", text):
            return False
        stored = ids.tobytes()
        cuts = (token_ends.searchsorted(word_ends, "right") * ids.itemsize).tolist()
        known.update(zip(words, (stored[start:end] for start, end in itertools.pairwise([0, *cuts])), strict=True))
        self._characters_kept += len(text)
        return True


def keeps_words_apart(tokenizer: Any, steps: list[dict[str, Any]]) -> bool:
    """For a byte-level BPE that adds nothing to a text. `steps` are those of its pre-tokenizer, as JSON."""
    added = tokenizer.get_added_tokens_decoder().values()
    if tokenizer.model.dropout or any(token.single_word or re.search(r"\S ", token.content) for token in added):
        return False
    splits = [step for step in steps if step["type"] == "Split"]
    if not splits:
        return steps[-1]["type"] == "ByteLevel" and steps[-1].get("use_regex", True)  # GPT-2's pattern
    return steps[-1]["type"] == "ByteLevel" and all(map(_is_known, splits))


def _is_known(split: dict[str, Any]) -> bool:
    return split["pattern"].get("Regex") in _KNOWN_PATTERNS and split["behavior"] == "Isolated" and not split["invert"]
