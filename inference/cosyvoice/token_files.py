"""Speech tokens in a JSON file, together with the name of the tokenizer that gives them their meaning."""

import json
from pathlib import Path

from data_prep.rows import BadRow
from data_prep.speech.utterance import as_speech_tokens
from modeling.cosyvoice.config import CODES_PER_SECOND, FROM_DATA, CosyVoiceConfig
from trainyard import atomic_files
from trainyard.errors import UserError
from trainyard.text_files import read_text

MAX_SPEECH_TOKENS = 3600 * CODES_PER_SECOND


def write_speech_tokens(path: Path, text: str, tokens: list[int], config: CosyVoiceConfig) -> None:
    atomic_files.write_json(path, {"text": text, "speech_tokenizer": config.speech_tokenizer, "speech_tokens": tokens})


def read_speech_tokens(path: Path, config: CosyVoiceConfig) -> list[int]:
    try:
        stored = json.loads(read_text(path))
        if not isinstance(stored, dict) or "speech_tokens" not in stored:
            raise BadRow('expected {"speech_tokens": [...]}')
        tokens = as_speech_tokens(stored["speech_tokens"])
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
    except (BadRow, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    size = config.speech_token_size
    if not 0 < len(tokens) <= MAX_SPEECH_TOKENS or not 0 <= min(tokens) <= max(tokens) < size:
        raise UserError(f"{path}: expected 1 to {MAX_SPEECH_TOKENS:,} speech tokens, each from 0 to {size - 1}")
    # Where one side lacks the checksum, the names alone are compared.
    theirs = str(stored.get("speech_tokenizer") or FROM_DATA)
    ours = config.speech_tokenizer
    if FROM_DATA not in (theirs, ours) and not (theirs.startswith(ours) or ours.startswith(theirs)):
        raise UserError(f"{path}: these tokens are from {theirs}, but the model's are from {ours}")
    return tokens
