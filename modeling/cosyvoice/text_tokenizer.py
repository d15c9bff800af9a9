"""The two text tokenizers: the official Qwen2 BPE, and plain bytes for models that start from nothing."""

from pathlib import Path

from tokenizers import Tokenizer

from modeling.byte_tokenizer import new_byte_tokenizer
from trainyard.errors import UserError

# Upstream adds these at load time, so their order decides their ids.
SPECIAL_TOKENS = [
    "<|im_start|>", "<|im_end|>", "<|endofprompt|>", "[breath]", "<strong>", "</strong>", "[noise]", "[laughter]",
    "[cough]", "[clucking]", "[accent]", "[quick_breath]", "<laughter>", "</laughter>", "[hissing]", "[sigh]",
    "[vocalized-noise]", "[lipsmack]", "[mn]",
]  # fmt: skip
_OFFICIAL_VOCABULARY = 151936
_OFFICIAL_END_OF_PROMPT = 151646


def byte_tokenizer() -> Tokenizer:
    return new_byte_tokenizer(SPECIAL_TOKENS)


def official_tokenizer(folder: Path, embedding_rows: int) -> Tokenizer:
    from transformers import Qwen2Tokenizer

    if not (folder / "tokenizer.json").is_file() and not all(
        (folder / n).is_file() for n in ("vocab.json", "merges.txt")
    ):
        raise UserError(f"--model: {folder} lacks the text tokenizer (vocab.json and merges.txt)")
    tokenizer = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    end_of_prompt = tokenizer.token_to_id("<|endofprompt|>")
    if embedding_rows == _OFFICIAL_VOCABULARY and end_of_prompt != _OFFICIAL_END_OF_PROMPT:
        raise UserError(
            f"--model: the tokenizer in {folder} gives <|endofprompt|> the id {end_of_prompt}, not "
            f"{_OFFICIAL_END_OF_PROMPT}. It is not CosyVoice2's; a stock Qwen2.5 tokenizer does this"
        )
    if tokenizer.get_vocab_size() > embedding_rows:
        raise UserError(f"--model: the tokenizer in {folder} has more tokens than the {embedding_rows} embeddings")
    return tokenizer


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids
