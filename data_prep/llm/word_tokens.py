"""Tokenizes each distinct word once, for the tokenizers whose tokens provably never reach across a word's end."""

import re
from array import array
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
_LONGEST_KEPT_WORD = 64
_MOST_KEPT_WORDS = 2**17


class WordTokens(dict[str, bytes]):
    """The token ids of each word, as int32. A look-up costs a small part of what the tokenizer spends on a word."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer

    def ids(self, text: str) -> np.ndarray:
        return np.frombuffer(b"".join(map(self.__getitem__, _WORD.findall(text))), np.int32)

    def __missing__(self, word: str) -> bytes:
        (encoding,) = self._tokenizer.encode_batch_fast([word], add_special_tokens=False)
        ids = array("i", encoding.ids).tobytes()
        if len(self) >= _MOST_KEPT_WORDS:
            self.clear()
        if len(word) <= _LONGEST_KEPT_WORD:
            self[word] = ids
        return ids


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
