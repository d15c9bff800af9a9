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
# CosyVoice3 adds ARPAbet phones and pinyin, with which a text can fix a pronunciation.
_PHONETIC_UNITS = """
AA AA0 AA1 AA2 AE AE0 AE1 AE2 AH AH0 AH1 AH2 AO AO0 AO1 AO2 AW AW0 AW1 AW2 AY AY0 AY1 AY2 B CH D DH EH EH0 EH1
EH2 ER ER0 ER1 ER2 EY EY0 EY1 EY2 F G HH IH IH0 IH1 IH2 IY IY0 IY1 IY2 JH K L M N NG OW OW0 OW1 OW2 OY OY0 OY1
OY2 P R S SH T TH UH UH0 UH1 UH2 UW UW0 UW1 UW2 V W Y Z ZH a ai an ang ao b c ch d e ei en eng f g h i ian in
ing iu ià iàn iàng iào iá ián iáng iáo iè ié iòng ióng iù iú iā iān iāng iāo iē iě iōng iū iǎ iǎn iǎng iǎo iǒng
iǔ j k l m n o ong ou p q r s sh t u uang ue un uo uà uài uàn uàng uá uái uán uáng uè ué uì uí uò uó uā uāi uān
uāng uē uě uī uō uǎ uǎi uǎn uǎng uǐ uǒ vè w x y z zh à ài àn àng ào á ái án áng áo è èi èn èng èr é éi én éng ér
ì ìn ìng í ín íng ò òng òu ó óng óu ù ùn ú ún ā āi ān āng āo ē ēi ēn ēng ě ěi ěn ěng ěr ī īn īng ō ōng ōu ū ūn ǎ
ǎi ǎn ǎng ǎo ǐ ǐn ǐng ǒ ǒng ǒu ǔ ǔn ǘ ǚ ǜ
"""
COSYVOICE3_SPECIAL_TOKENS = [*SPECIAL_TOKENS, "<|endofsystem|>", *(f"[{unit}]" for unit in _PHONETIC_UNITS.split())]
END_OF_PROMPT = "<|endofprompt|>"
COSYVOICE3_PREAMBLE = "You are a helpful assistant."
"""CosyVoice3 always reads an instruction. This is the one that asks for nothing."""
_OFFICIAL_VOCABULARY = 151936
_OFFICIAL_END_OF_PROMPT = 151646


def byte_tokenizer() -> Tokenizer:
    return new_byte_tokenizer(SPECIAL_TOKENS)


def official_tokenizer(folder: Path, embedding_rows: int, version: int = 2) -> Tokenizer:
    from transformers import Qwen2Tokenizer

    if not (folder / "tokenizer.json").is_file() and not all(
        (folder / n).is_file() for n in ("vocab.json", "merges.txt")
    ):
        raise UserError(f"--model: {folder} lacks the text tokenizer (vocab.json and merges.txt)")
    tokenizer = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.add_special_tokens(COSYVOICE3_SPECIAL_TOKENS if version == 3 else SPECIAL_TOKENS)
    end_of_prompt = tokenizer.token_to_id(END_OF_PROMPT)
    if embedding_rows == _OFFICIAL_VOCABULARY and end_of_prompt != _OFFICIAL_END_OF_PROMPT:
        raise UserError(
            f"--model: the tokenizer in {folder} gives <|endofprompt|> the id {end_of_prompt}, not "
            f"{_OFFICIAL_END_OF_PROMPT}. It is not CosyVoice{version}'s; a stock Qwen2.5 tokenizer does this"
        )
    if tokenizer.get_vocab_size() > embedding_rows:
        raise UserError(f"--model: the tokenizer in {folder} has more tokens than the {embedding_rows} embeddings")
    return tokenizer


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def split_instruction(text: str) -> tuple[str, str]:
    """The instruction with its closing mark, or nothing, and then the words to speak."""
    instruction, mark, spoken = text.rpartition(END_OF_PROMPT)
    return instruction + mark, spoken
