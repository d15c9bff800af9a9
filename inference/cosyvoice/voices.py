"""Chooses the voice to speak in: that of a recording, or one that the model has stored."""

import logging
from dataclasses import replace

import torch

from data_prep.rows import BadRow, blaming
from data_prep.speech.audio import Clip
from modeling.cosyvoice.config import CODES_PER_SECOND
from modeling.cosyvoice.flow.config import SAMPLE_RATE
from modeling.cosyvoice.flow.prompt import FlowPrompt
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.speakers import ENCODER_FILE, ENCODER_SAMPLE_RATE, SpeakerEncoder, Voice, read_voices
from modeling.cosyvoice.text_tokenizer import encode_text
from modeling.resampling import sinc_resample
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
MAX_PROMPT_SECONDS = 30
_LISTED_NAMES = 20


def tokens_of_recording(clip: Clip, source: CosyVoiceFolder, flag: str) -> list[int]:
    tokenizer = source.speech_tokenizer()
    if tokenizer is None:
        raise UserError(f"{flag} needs a speech tokenizer, and --model has none")
    with blaming(flag):
        if clip.probe().seconds > MAX_PROMPT_SECONDS:
            raise UserError(f"{flag} is longer than {MAX_PROMPT_SECONDS} seconds")
        try:
            return tokenizer.encode(clip.read(tokenizer.sample_rate))
        except ValueError as error:
            raise BadRow(str(error)) from None


def stored_voice(parts: Parts, name: str | None) -> Voice:
    """Without a name, it is the first voice: that of the corpus that the model was last trained on."""
    voices = read_voices(parts.path) if parts.has_flow else {}
    if name is None and not voices:
        if parts.has_flow:
            logger.warning("the model has no stored speaker, so the voice is arbitrary. Give --prompt_audio")
        return Voice()
    if name is None:
        name = next(iter(voices))
        if len(voices) > 1:
            logger.warning("speaking as %s, the first of %d stored voices. Choose with --speaker", name, len(voices))
    if name not in voices:
        listed = ", ".join(list(voices)[:_LISTED_NAMES]) + (", ..." if len(voices) > _LISTED_NAMES else "")
        raise UserError(f"--speaker: the model has no voice named {name!r}. It has: {listed or 'none'}")
    return voices[name]


def recorded_voice(clip: Clip, transcript: str, source: CosyVoiceFolder, parts: Parts, speaker: str | None) -> Voice:
    """Without a `transcript`, only the flow hears the recording, which suits a text in another language."""
    tokens = tokens_of_recording(clip, source, "--prompt_audio")
    voice = Voice()
    if parts.has_flow:
        with blaming("--prompt_audio"):
            voice.flow = _flow_prompt(clip, tokens, source, parts, speaker)
        tokens = list(voice.flow.tokens)
    if not transcript:
        return voice
    return replace(voice, transcript=encode_text(source.text_tokenizer, transcript), speech=tokens)


def _flow_prompt(
    clip: Clip, tokens: list[int], source: CosyVoiceFolder, parts: Parts, speaker: str | None
) -> FlowPrompt:
    rate = clip.probe().sample_rate
    samples = clip.read(rate)
    if len(samples) < rate / CODES_PER_SECOND:
        raise BadRow("it is shorter than one speech token")
    if source.official_folder and rate < ENCODER_SAMPLE_RATE:
        logger.warning("--prompt_audio has only %d Hz, so the voice will sound as dull as it does", rate)
    mel = parts.mel.log_mel(sinc_resample(samples, rate, SAMPLE_RATE))
    return FlowPrompt.aligned(_speaker_vector(samples, rate, source, parts, speaker), tokens, mel)


def _speaker_vector(
    samples: torch.Tensor, rate: int, source: CosyVoiceFolder, parts: Parts, speaker: str | None
) -> torch.Tensor:
    if parts.speaker_encoder_file and speaker is None:
        return SpeakerEncoder(parts.speaker_encoder_file).encode(sinc_resample(samples, rate, ENCODER_SAMPLE_RATE))
    if source.official_folder and speaker is None:
        logger.warning("--model has no %s, so the speaker vector is not that of --prompt_audio", ENCODER_FILE)
    return stored_voice(parts, speaker).flow.speaker
