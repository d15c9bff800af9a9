"""Judges generated speech as a listener would: by whether the words are there, and by whose voice it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from inference.cosyvoice.renderer import Rendered
from modeling import whisper
from modeling.cosyvoice.speakers import SpeakerEncoder
from modeling.resampling import sinc_resample


@dataclass
class Sentence:
    speech: Rendered
    text: str
    """What it should say. It is empty if that is not known."""
    speaker: torch.Tensor | None
    """The vector of who it should sound like."""


@dataclass
class SpeechScorer:
    """Whisper and the encoder are loaded for each evaluation, so that they take no memory in between."""

    whisper_folder: Path | None
    language: str | None
    speaker_encoder_file: Path | None

    @property
    def has_any(self) -> bool:
        return bool(self.whisper_folder or self.speaker_encoder_file)

    def score(self, sentences: Sequence[Sentence], device: torch.device) -> dict[str, float]:
        clips = [sinc_resample(each.speech.samples, each.speech.sample_rate, whisper.SAMPLE_RATE) for each in sentences]
        scores = {}
        with_text = [(clip, each.text) for clip, each in zip(clips, sentences, strict=True) if each.text]
        if self.whisper_folder and with_text:
            recognizer = whisper.Whisper(self.whisper_folder, device, self.language)
            heard = recognizer.transcribe([clip for clip, _ in with_text])
            references = [text for _, text in with_text]
            scores["word_error_rate"] = whisper.word_error_rate(references, [each.text for each in heard])

        with_voice = [
            (clip, each.speaker) for clip, each in zip(clips, sentences, strict=True) if each.speaker is not None
        ]
        if self.speaker_encoder_file and with_voice:
            encoder = SpeakerEncoder(self.speaker_encoder_file)
            cosines = [torch.cosine_similarity(encoder.encode(clip), speaker, dim=0) for clip, speaker in with_voice]
            scores["speaker_similarity"] = float(torch.stack(cosines).mean())
        return scores
