"""The tokenizer of models that start from nothing."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers


def new_byte_tokenizer(special_tokens: list[str]) -> Tokenizer:
    """Needs no download and no training, and can spell any text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer
