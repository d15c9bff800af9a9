"""The trained tokens are those that the tokenizer's own offsets name, however they are found."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from data_prep.llm.chat.template import Passage
from data_prep.llm.passage_tokens import PassageTokenizer, spells_out_bytes
from data_prep.llm.word_tokens import WordTokens, keeps_words_apart

PIECES = ["the", " train", " ", "  ", "\n", "12", "你好", "é", "e\u0301", "😀", "<end>", "<你>", "\x04", ".", "A"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
WORDS = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}|\s+"), "isolated")
ONLY_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
ALPHABET = pre_tokenizers.ByteLevel.alphabet()


def trained_tokenizer(pre_tokenizer, normalizer=None, post_processor=None, alphabet=ALPHABET, strips=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.normalizer = normalizer
    backend.post_processor = post_processor
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["the train  12 你好你 é.\n"] * 3, trainer)
    backend.add_special_tokens([AddedToken("<end>", rstrip=strips), "<你>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


KINDS = {
    "GPT-2": (True, trained_tokenizer(BYTES)),
    "Qwen": (True, trained_tokenizer(pre_tokenizers.Sequence([WORDS, ONLY_BYTES]), normalizers.NFC())),
    "lacks some bytes": (True, trained_tokenizer(BYTES, alphabet=[])),
    "adds a space": (False, trained_tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=True))),
    "trims offsets": (False, trained_tokenizer(BYTES, post_processor=processors.ByteLevel(trim_offsets=True))),
    "strips spaces": (False, trained_tokenizer(BYTES, strips=True)),
    "lower case": (False, trained_tokenizer(BYTES, normalizers.Lowercase())),
    "SentencePiece": (False, trained_tokenizer(pre_tokenizers.Metaspace(prepend_scheme="first"))),
}
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(texts, texts, texts)
def test_a_token_is_trained_if_one_of_its_characters_is(kind, before, answer, after):
    is_byte_level, tokenizer = KINDS[kind]
    assert spells_out_bytes(tokenizer.backend_tokenizer) == is_byte_level
    text = before + answer + after
    start = len(before)
    end = start + len(answer)
    expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ranges = [(first, max(last, first + 1)) for first, last in expected.offset_mapping]
    expected_trained = [token for token, (first, last) in enumerate(ranges) if token and first < end and last > start]

    ids, [trained] = PassageTokenizer(tokenizer)(Passage(text, [(start, end)]))
    assert ids.tolist() == expected.input_ids
    assert list(range(*trained)) == expected_trained
    ids, untrained = PassageTokenizer(tokenizer)(Passage(text, []))
    assert (ids.tolist(), untrained) == (expected.input_ids, [])


def merging_all(*steps, added=()):
    """It has learned to merge whatever its pre-tokenizer leaves together, so a wrong cut changes the tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=ALPHABET, show_progress=False)
    backend.train_from_iterator(map("".join, itertools.product(WORD_PIECES, repeat=3)), trainer)
    backend.add_tokens(list(added))
    return backend


def split_by(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


WORD_PIECES = ["a", "'s", " ", "\n", "\xa0", "\x1c", "1", ".", "你"]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize(
    ("steps", "added", "is_safe"),
    [
        pytest.param([BYTES], ["  ", "a."], True, id="GPT-2"),
        pytest.param([pre_tokenizers.Digits(individual_digits=True), BYTES], [], True, id="SmolLM2"),
        pytest.param([split_by(QWEN), ONLY_BYTES], [], True, id="Qwen"),
        pytest.param([split_by(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), ONLY_BYTES], [], True, id="Llama 3"),
        pytest.param([ONLY_BYTES], [], False, id="no pattern"),
        pytest.param([split_by(r"\S+ ?"), ONLY_BYTES], [], False, id="another pattern"),
        pytest.param([BYTES], ["a a"], False, id="an added token of two words"),
    ],
)
def test_words_are_tokenized_apart_only_where_that_changes_nothing(steps, added, is_safe):
    backend = merging_all(*steps, added=added)
    described = json.loads(backend.to_str())["pre_tokenizer"]["pretokenizers"]
    assert keeps_words_apart(backend, described) == is_safe
    words = WordTokens(backend)
    all_texts = map("".join, itertools.product(WORD_PIECES, repeat=4))
    assert all(words.ids(text).tolist() == backend.encode(text).ids for text in all_texts) == is_safe
