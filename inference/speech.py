"""Speaks a text with a CosyVoice model."""

import itertools
import sys
from collections.abc import Iterator
from functools import cached_property

from data_prep.speech.audio import Clip
from exporting.on_demand import as_model
from inference.cosyvoice.renderer import Renderer
from inference.cosyvoice.synthesis import TokenWriter, with_instruction
from inference.cosyvoice.voices import recorded_voice, stored_voice
from inference.inputs import as_clip, check_range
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


class Synthesizer(api.SpeechSynthesizer):
    """Each network is loaded when it is first needed."""

    def __init__(self, source: CosyVoiceFolder, parts: Parts, cuda_graph: bool = True) -> None:
        self.source = source
        self.parts = parts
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

    def loaded(self) -> "Synthesizer":
        _ = self.writer, self.renderer
        return self

    @cached_property
    def writer(self) -> TokenWriter:
        model = self.source.build_model().to(best_device()).eval()
        return TokenWriter(model, self.source.text_tokenizer, self._cuda_graph, warn_cut_off)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer.load(self.parts, self.source.codec, best_device())

    def voice(self, speaker: str | None, prompt_audio: Clip | None, prompt_text: str) -> Voice:
        if prompt_text and not prompt_audio:
            raise UserError("--prompt_text needs --prompt_audio")
        self.require_flow("--speaker", speaker)
        self.require_flow("--prompt_audio without --prompt_text", prompt_audio and not prompt_text)
        if prompt_audio:
            return recorded_voice(prompt_audio, prompt_text, self.source, self.parts, speaker)
        return stored_voice(self.parts, speaker)

    def instructed(self, text: str, instruct: str) -> str:
        return with_instruction(text, instruct, self.source.config.version)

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
            (pieces,) = self.writer.write([self.instructed(text, instruct)], voice, seed)
            (speech,) = self.renderer.render([pieces], voice.flow, speed)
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
        chunks = self.renderer.stream(self.writer.stream(self.instructed(text, instruct), voice, seed), voice.flow)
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
