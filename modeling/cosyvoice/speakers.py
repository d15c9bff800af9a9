"""Speaker vectors: how they are made from audio, and how a model folder stores voices by name."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import torch

from modeling import exported
from modeling.cosyvoice.flow.config import MEL_BINS, SPEAKER_WIDTH
from modeling.cosyvoice.flow.prompt import FlowPrompt
from modeling.onnx_graph import open_graph
from modeling.torch_files import read_dict, write_dict

ENCODER_FILE = "campplus.onnx"
STORED_FILE = "spk2info.pt"
ENCODER_SAMPLE_RATE = 16000
_FRAME = 400
_HOP = 160
_FFT_SIZE = 512
_LEAST_SAMPLES = ENCODER_SAMPLE_RATE // 4


@dataclass
class Voice:
    """What the networks need in order to speak like someone."""

    flow: FlowPrompt = field(default_factory=FlowPrompt)
    transcript: Sequence[int] = ()
    """The text tokens of a prompt that the language model continues."""
    speech: Sequence[int] = ()
    """That prompt's speech tokens."""


@cache
def _kaldi_filters() -> np.ndarray:
    from transformers.audio_utils import mel_filter_bank

    frequencies = _FFT_SIZE // 2 + 1
    return mel_filter_bank(
        frequencies, MEL_BINS, 20, 8000, ENCODER_SAMPLE_RATE, mel_scale="kaldi", triangularize_in_mel_space=True
    )


def filter_bank(samples: torch.Tensor) -> torch.Tensor:
    """Kaldi's log filter bank of 16 kHz audio, as [frames, 80]."""
    frames = samples.float().unfold(0, _FRAME, _HOP)
    frames = frames - frames.mean(1, keepdim=True)
    emphasised = frames - 0.97 * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
    window = torch.hann_window(_FRAME, periodic=False) ** 0.85
    power = torch.fft.rfft(emphasised * window, _FFT_SIZE).abs().square()
    return (power @ torch.from_numpy(_kaldi_filters()).float()).clamp_min(torch.finfo().eps).log()


class SpeakerEncoder:
    def __init__(self, path: Path) -> None:
        # Clips run side by side instead of in threads. On a GPU, the training may have left onnxruntime no memory.
        self._graph = open_graph(path, threads=1, may_use_gpu=False)

    def encode(self, samples: torch.Tensor) -> torch.Tensor:
        """From 16 kHz audio to [192]."""
        # The graph takes a standard deviation over time, which a few frames do not have.
        samples = torch.nn.functional.pad(samples, (0, max(0, _LEAST_SAMPLES - len(samples))))
        features = filter_bank(samples)
        features = features - features.mean(0)
        (vector,) = self._graph.run(None, {self._graph.get_inputs()[0].name: features[None].numpy()})[0]
        return torch.from_numpy(vector)


def vector_of_name(name: str) -> torch.Tensor:
    """For a model without an encoder: a random vector that stands for this speaker, and is the same in every run."""
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
    return torch.randn(SPEAKER_WIDTH, generator=torch.Generator().manual_seed(seed))


def read_voices(folder: Path | None) -> dict[str, Voice]:
    """An entry is either a speaker's vector alone, or a whole prompt that upstream has saved."""
    if folder is None or not (folder / STORED_FILE).is_file():
        return {}
    with exported.explained_damage(folder):
        return {str(name): _voice(entry) for name, entry in read_dict(folder / STORED_FILE).items()}


def read_speaker_vectors(folder: Path | None) -> dict[str, torch.Tensor]:
    return {name: voice.flow.speaker for name, voice in read_voices(folder).items()}


def _voice(entry: Mapping[str, torch.Tensor]) -> Voice:
    if "flow_embedding" not in entry:
        return Voice(FlowPrompt(entry["embedding"].float().reshape(SPEAKER_WIDTH)))
    prompt = FlowPrompt.aligned(
        entry["flow_embedding"].float().reshape(SPEAKER_WIDTH),
        entry["flow_prompt_speech_token"][0].tolist(),
        entry["prompt_speech_feat"][0].float(),
    )
    return Voice(prompt, entry["prompt_text"][0].tolist(), entry["llm_prompt_speech_token"][0].tolist())


def store_speakers(vectors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Puts these speakers first in the folder's file. The voices that it has under other names stay."""
    if not vectors:
        return
    path = folder / STORED_FILE
    entries = {name: {"embedding": vector[None].clone()} for name, vector in vectors.items()}
    earlier = read_dict(path) if path.is_file() else {}
    write_dict({**entries, **{name: entry for name, entry in earlier.items() if name not in entries}}, path)
