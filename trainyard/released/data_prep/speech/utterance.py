from collections.abc import Collection
from pathlib import Path

from data_prep.cache import ignore
from data_prep.rows import LeftOut
from data_prep.speech.reading import PLAIN
from data_prep.speech.table import read_table
from data_prep.speech.utterance import Utterance
from data_prep.tables import Record
from trainyard.errors import DataError

TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")
AUDIO_COLUMNS = ("audio", "wav", "path", "file", "file_name", "audio_path", "audio_file", "audio_filepath", "wav_path")
TOKEN_COLUMNS = ("speech_tokens", "speech_token")
ID_COLUMNS = ("id", "utt", "utt_id", "key")
COLUMNS_WITHOUT_AUDIO = {*TEXT_COLUMNS, *TOKEN_COLUMNS, *ID_COLUMNS, "speech_tokenizer"}
COLUMNS = {*COLUMNS_WITHOUT_AUDIO, *AUDIO_COLUMNS, "audio_data", "offset", "duration", "start", "end"}


def names_an_utterance(columns: Collection[str]) -> bool:
    return PLAIN.is_header(columns)


def from_record(record: Record, folder: Path) -> Utterance | LeftOut:
    """Reads the record as a table of one row."""
    try:
        return next(read_table(folder / "record", lambda: iter([record]), PLAIN, ignore))
    except DataError as error:
        return LeftOut(record.place, str(error).removeprefix(f"{folder / 'record'}: "))
