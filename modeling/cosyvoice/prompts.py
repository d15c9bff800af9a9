"""Makes a voice, or the speech tokens to convert, from a recording."""

import torch

from modeling.cosyvoice.config import CODES_PER_SECOND
from modeling.cosyvoice.flow.config import SAMPLE_RATE
from modeling.cosyvoice.flow.sampling import FlowPrompt
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.speakers import ENCODER_SAMPLE_RATE, SpeakerEncoder
from modeling.resampling import sinc_resample

MAX_PROMPT_SECONDS = 30
LEAST_PROMPT_SAMPLE_RATE = 16000


def flow_prompt(
    parts: Parts, samples: torch.Tensor, sample_rate: int, tokens: list[int], speaker: torch.Tensor
) -> FlowPrompt:
    """`tokens` are those of the recording. `speaker` is the vector to use if the model has no encoder."""
    if parts.speaker_encoder_file:
        encoder = SpeakerEncoder(parts.speaker_encoder_file)
        speaker = encoder.encode(sinc_resample(samples, sample_rate, ENCODER_SAMPLE_RATE))
    resampled = sinc_resample(samples, sample_rate, SAMPLE_RATE)
    shortest = SAMPLE_RATE // CODES_PER_SECOND
    padded = torch.nn.functional.pad(resampled, (0, max(0, shortest - len(resampled))))
    return FlowPrompt.aligned(speaker, tokens, parts.mel.log_mel(padded))
