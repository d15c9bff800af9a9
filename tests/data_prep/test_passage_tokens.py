"""The trained tokens are those that the tokenizer's own offsets name, however they are found."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from data_prep.llm.chat.template import Passage
from data_prep.llm.passage_tokens import PassageTokenizer, spells_out_bytes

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
    assert ids == expected.input_ids
    assert list(range(*trained)) == expected_trained
    assert PassageTokenizer(tokenizer)(Passage(text, [])) == (expected.input_ids, [])
