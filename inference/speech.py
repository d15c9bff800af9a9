"""Speaks a text with a CosyVoice model."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from data_prep.speech.audio import Clip
from exporting.on_demand import as_model
from inference.cosyvoice.renderer import Pieces, Rendered, Renderer
from inference.cosyvoice.synthesis import TokenWriter, with_instruction
from inference.cosyvoice.voices import recorded_voice, stored_voice, tokens_of_recording
from inference.inputs import as_clip, check_range
from inference.read_files import files_of_model
from inference.threads import Calls
from modeling.cosyvoice.flow.config import SAMPLE_RATE
from modeling.cosyvoice.folder import MODEL_FILES, CosyVoiceFolder
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.speakers import Voice
from modeling.cosyvoice.text_tokenizer import END_OF_PROMPT, split_instruction
from modeling.devices import best_device
from modeling.model_source import find_model
from trainyard import api
from trainyard.errors import UserError
from trainyard.text_files import is_unicode

MAX_TEXT_CHARACTERS = 20_000


@dataclass(frozen=True)
class Manner:
    """How texts are spoken."""

    voice: Voice
    instruct: str = ""
    speed: float = 1.0
    seed: int = 0


class Synthesizer(api.SpeechSynthesizer):
    """Speaks in two stages: from texts to speech tokens, and from those to audio.

    The Python API and synthesize_cosyvoice.py both join these stages. Each network is loaded when it is first needed.
    """

    def __init__(self, source: CosyVoiceFolder, parts: Parts, cuda_graph: bool = True) -> None:
        self.source = source
        self.parts = parts
        self.device = best_device()
        self._cuda_graph = cuda_graph
        self._calls = Calls()

    @classmethod
    def open(cls, name: str, needs_language_model: bool = True, cuda_graph: bool = True) -> "Synthesizer":
        """Speech tokens and recordings can be turned into audio by a folder that has no language model."""
        path = find_model(as_model(name), MODEL_FILES)
        source = CosyVoiceFolder.open(path) if needs_language_model or path.is_file() else Parts.open(path).tokenizers()
        if source is None:
            raise UserError(f"--model: {path} has only a vocoder. Train a flow for it with train_cosyvoice_flow.py")
        return cls(source, Parts.in_folder(source.path or path), cuda_graph)

    def loaded(self, for_tokens: bool = True, for_audio: bool = True) -> "Synthesizer":
        if for_tokens:
            _ = self._writer
        if for_audio:
            _ = self._renderer
        return self

    @cached_property
    def _writer(self) -> TokenWriter:
        model = self.source.build_model().to(self.device).eval()
        return TokenWriter(model, self.source.text_tokenizer, self._cuda_graph, warn_cut_off)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer.load(self.parts, self.source.codec, self.device)

    @property
    def makes_audio(self) -> bool:
        return self.source.codec is not None or self.parts.has_flow

    def list_files(self) -> list[Path]:
        weights = self.source.weights_file or self.parts.path
        return files_of_model(weights, MODEL_FILES) if weights else []

    def set_sampling(self, top_p: float | None, top_k: int | None) -> None:
        """None keeps the model's own value."""
        sampling = self.source.config.sampling
        self.source.config.sampling = replace(sampling, top_p=top_p or sampling.top_p, top_k=top_k or sampling.top_k)

    def voice(
        self, speaker: str | None, prompt_audio: Clip | None, prompt_text: str, cross_lingual: bool = False
    ) -> Voice:
        """With `cross_lingual`, only the flow gets the prompt."""
        if prompt_text and not prompt_audio:
            raise UserError("--prompt_text needs --prompt_audio")
        self.require_flow("--speaker", speaker)
        self.require_flow("--prompt_audio without --prompt_text", prompt_audio and not prompt_text)
        if prompt_audio:
            voice = recorded_voice(prompt_audio, prompt_text, self.source, self.parts, speaker)
        else:
            voice = stored_voice(self.parts, speaker)
        return Voice(voice.flow) if cross_lingual else voice

    def tokenize(self, recording: Clip, flag: str) -> list[int]:
        return tokens_of_recording(recording, self.source, flag)

    def write_tokens(self, texts: Sequence[str], manner: Manner) -> Sequence[Pieces]:
        """The texts run as one batch."""
        return self._writer.write([self._as_read(text, manner) for text in texts], manner.voice, manner.seed)

    def stream_tokens(self, text: str, manner: Manner) -> Iterator[Iterator[int]]:
        return self._writer.stream(self._as_read(text, manner), manner.voice, manner.seed)

    def _as_read(self, text: str, manner: Manner) -> str:
        """The text as the language model gets it."""
        return with_instruction(text, manner.instruct, self.source.config.version)

    def render(self, spoken: Sequence[Pieces], manner: Manner) -> list[Rendered]:
        return self._renderer.render(spoken, manner.voice.flow, manner.speed)

    def render_stream(self, pieces: Iterable[Iterable[int]], manner: Manner) -> Iterator[torch.Tensor]:
        """Gives samples at `SAMPLE_RATE` while the tokens are still coming."""
        return self._renderer.stream(pieces, manner.voice.flow)

    def require_flow(self, flag: str, is_given: object) -> None:
        if is_given and not self.parts.has_flow:
            raise UserError(f"{flag} needs a flow, and --model has none. train_cosyvoice_flow.py trains one")

    def require_streaming(self) -> None:
        self.require_flow("--stream", True)
        if not self.parts.has_vocoder:
            raise UserError("--stream needs a vocoder, and --model has none. train_vocoder.py trains one")

    def __call__(
        self,
        text: str,
        *,
        speaker: str | None = None,
        prompt_audio: api.AudioInput | None = None,
        prompt_text: str = "",
        instruct: str = "",
        speed: float = 1.0,
        seed: int = 0,
    ) -> api.Speech:
        check_text(text, "the text", instruct, prompt_text)
        check_range("speed", speed, 0.25, 4)
        self.require_flow("--speed", speed != 1)
        self.require_flow("Making audio", self.source.codec is None)
        with self._calls.turn():
            voice = self.voice(speaker, None if prompt_audio is None else as_clip(prompt_audio), prompt_text)
            manner = Manner(voice, instruct, speed, seed)
            (pieces,) = self.write_tokens([text], manner)
            (speech,) = self.render([pieces], manner)
            samples = speech.samples.float().cpu().numpy()
        return api.Speech(samples, speech.sample_rate, list(itertools.chain(*pieces)))

    def stream(
        self,
        text: str,
        *,
        speaker: str | None = None,
        prompt_audio: api.AudioInput | None = None,
        prompt_text: str = "",
        instruct: str = "",
        seed: int = 0,
    ) -> Iterator[api.Speech]:
        check_text(text, "the text", instruct, prompt_text)
        self.require_streaming()
        with self._calls.turn():
            voice = self.voice(speaker, None if prompt_audio is None else as_clip(prompt_audio), prompt_text)
        manner = Manner(voice, instruct, seed=seed)
        chunks = self.render_stream(self.stream_tokens(text, manner), manner)
        return self._calls.in_turns(api.Speech(chunk.float().cpu().numpy(), SAMPLE_RATE) for chunk in chunks)


def check_text(text: str, place: str, instruct: str, prompt_text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS or not is_unicode(text):
        raise UserError(f"{place} must be UTF-8, and at most {MAX_TEXT_CHARACTERS:,} characters")
    check_prompt(instruct + prompt_text)
    instruction, spoken = split_instruction(text)
    if not spoken.strip():
        raise UserError(f"{place} has no words to speak")
    if instruction and instruct:
        raise UserError(f"{place} has an instruction before {END_OF_PROMPT}, and --instruct gives another")
    if prompt_text and (instruction or instruct):
        raise UserError("an instruction takes the prompt's place, so it cannot go with --prompt_text")


def check_prompt(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS or not is_unicode(text):
        raise UserError(f"--prompt_text and --instruct must be UTF-8, and at most {MAX_TEXT_CHARACTERS:,} characters")


def warn_cut_off(piece: str) -> None:
    advice = "Try another --seed, or train for longer"
    print(f'warning: the speech for "{piece}" did not end, and was cut off. {advice}', file=sys.stderr)
