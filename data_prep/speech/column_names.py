"""The names that tables give to each part of an utterance."""

# The names of a part come in ranks. The best rank wins, and two names of one rank are a conflict.
NAMES: dict[str, list[tuple[str, ...]]] = {
    "text": [
        ("text",),
        ("transcript", "transcription", "sentence"),
        ("normalized_text", "text_normalized", "normalised_text", "normalized_transcription"),
        ("txt", "text_original", "original_text", "raw_text", "raw_transcription"),
    ],
    "audio": [
        ("audio",),
        ("wav", "path", "file", "file_name", "audio_path", "audio_file", "audio_filepath", "wav_path"),
        ("filename", "file_path", "filepath", "wav_filename", "wav_file"),
    ],
    "audio_data": [("audio_data",)],
    "speech_tokens": [("speech_tokens",), ("speech_token",)],
    "speech_tokenizer": [("speech_tokenizer",)],
    "id": [("id",), ("utt",), ("utt_id",), ("key",)],
    "instruct": [("instruct",), ("instruct_text",)],
    "start": [("start",), ("start_time", "begin", "begin_time", "start_seconds", "start_sec")],
    "end": [("end",), ("end_time", "stop", "stop_time", "end_seconds", "end_sec")],
    "offset": [("offset",)],
    "duration": [("duration",)],
}
PART_OF_NAME = {name: part for part, ranks in NAMES.items() for rank in ranks for name in rank}
