"""Speaks a text with a CosyVoice model, in a stored voice or in that of a recording.

python scripts/synthesize_cosyvoice.py --model outputs/train_cosyvoice/final --text "Hello." --output hello.wav
python scripts/synthesize_cosyvoice.py --model FunAudioLLM/CosyVoice2-0.5B --input texts.txt --output spoken \
    --prompt_audio me.wav --prompt_text "The words of that recording."
"""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import trainyard.quick_imports

import numpy as np
import torch

from data_prep.speech.audio import AUDIO_SUFFIXES, Clip, write_wav
from inference.cosyvoice.renderer import Pieces, Rendered
from inference.cosyvoice.token_files import read_speech_tokens, write_speech_tokens
from inference.read_files import check_none_is_replaced, files_of_checkpoint
from inference.speech import Manner, Synthesizer, check_prompt, check_text
from modeling.cosyvoice import CODES_PER_SECOND, SAMPLE_RATE
from training.command_line import option, run_command
from trainyard import UserError
from trainyard.fingerprints import fingerprint_files
from trainyard.outputs import Progress, check_free, resuming, writing
from trainyard.text_files import read_lines

STANDARD_OUTPUT = "-"
NOT_HEARD = ("output", "overwrite", "input", "batch_size", "cuda_graph")
"""The options that may change when a job on --input goes on."""


@dataclass
class Options:
    model: str = option("", "A final/ folder, a checkpoint, the official folder, or a hub id", is_path=True)
    text: str = option("", "What to say")
    output: str = option(
        "", "A .wav (default: speech.wav), a .json for the tokens alone, - for raw audio, or the folder for --input"
    )
    overwrite: bool = option(False, "Replace the output if it exists")
    prompt_audio: str | None = option(None, "A recording whose voice to speak in", is_path=True)
    prompt_text: str = option("", "The words of --prompt_audio; leave them out for a text in another language")
    seed: int = option(0, "Another seed gives another reading", at_least=0, at_most=2**32 - 1)
    top_p: float | None = option(
        None, "Share of the probability to draw from (default: the model's)", at_least=1e-6, at_most=1
    )
    top_k: int | None = option(None, "Most tokens to draw from (default: the model's)", at_least=1)
    speaker: str | None = option(None, "A voice that the model has stored (default: the first)")
    instruct: str = option("", "How to say it, such as: Speak slowly.")
    cross_lingual: bool = option(False, "Take only the voice from a saved prompt, and not its language")
    speed: float = option(1.0, "Above 1, the speech is faster", at_least=0.25, at_most=4)
    stream: bool = option(False, "Make the audio while the tokens are still being made")
    input: str | None = option(None, "A file with one text on each line, instead of --text", is_path=True)
    batch_size: int = option(16, "Lines of --input that are spoken at once", at_least=1)
    source_audio: str | None = option(None, "A recording to convert into the voice, instead of --text", is_path=True)
    speech_tokens: str | None = option(None, 'A JSON file with "speech_tokens", instead of --text', is_path=True)
    save_mel: str | None = option(None, "Also write the log-mel to this .npy, as [80, frames]")
    precision: Literal["fp32", "bf16"] = option("fp32", "Of the language model and the flow")
    cuda_graph: bool = option(True, "On a GPU, replay each token's kernels from a CUDA graph")

    def __post_init__(self) -> None:
        sources = [self.text, self.input, self.source_audio, self.speech_tokens]
        if not self.model:
            raise UserError("--model is needed")
        if not any(sources):
            raise UserError("there is nothing to speak: --text is missing or empty")
        if len(list(filter(None, sources))) > 1:
            raise UserError("give only one of --text, --input, --source_audio and --speech_tokens")
        if self.text:
            self.check_text(self.text, "--text")
        check_prompt(self.prompt_text + self.instruct)
        if self.prompt_text and not self.prompt_audio:
            raise UserError("--prompt_text needs --prompt_audio")
        if self.instruct and not self.writes_tokens:
            raise UserError("--instruct needs --text or --input")
        if self.output == STANDARD_OUTPUT:
            self.stream = True
        if self.stream and (self.speed != 1 or self.save_mel or self.input):
            raise UserError("a stream cannot go with --speed, --save_mel or --input")
        if self.save_mel and (self.input or not self.save_mel.lower().endswith(".npy")):
            raise UserError("--save_mel takes a .npy file, and cannot go with --input")

    @property
    def writes_tokens(self) -> bool:
        """Whether the language model is needed."""
        return bool(self.text or self.input)

    def check_text(self, text: str, place: str) -> None:
        check_text(text, place, self.instruct, self.prompt_text)


@dataclass(frozen=True)
class Job:
    path: Path
    text: str = ""


def check_against_model(options: Options, synthesizer: Synthesizer) -> None:
    needs_flow = {
        "--speed": options.speed != 1,
        "--save_mel": options.save_mel,
        "--source_audio": options.source_audio,
        "--speech_tokens": options.speech_tokens and not synthesizer.source.codec,
    }
    for flag, is_given in needs_flow.items():
        synthesizer.require_flow(flag, is_given)
    if options.stream:
        synthesizer.require_streaming()
    parts = synthesizer.parts
    if parts.has_flow and not parts.has_vocoder:
        print("This model has no vocoder, so Griffin-Lim stands in. train_vocoder.py trains one", file=sys.stderr)


def output_path(options: Options, has_audio: bool) -> Path:
    path = Path(options.output or ("speech.wav" if has_audio else "speech.json")).expanduser()
    if path.suffix.lower() in AUDIO_SUFFIXES and not has_audio:
        path = path.with_suffix(".json")
        print(f"This model has no flow and no built-in codec, so its speech tokens go to {path}", file=sys.stderr)
    if has_audio and path.suffix.lower() not in (".wav", ".json"):
        raise UserError("--output must end in .wav, or in .json for the speech tokens")
    if path.suffix.lower() == ".json" and (options.stream or options.save_mel):
        raise UserError("--stream and --save_mel need an --output that ends in .wav")
    return path


def tokens_path(job: Job, options: Options, synthesizer: Synthesizer) -> Path | None:
    """The tokens lie beside a flow's audio, unless that is where they came from."""
    if job.path.suffix.lower() != ".wav":
        return job.path
    beside = job.path.with_suffix(".json")
    is_the_input = options.speech_tokens and beside.exists() and beside.samefile(options.speech_tokens)
    return beside if synthesizer.parts.has_flow and not is_the_input else None


def plan_jobs(options: Options, synthesizer: Synthesizer) -> list[Job]:
    """Each line of --input is named after its number."""
    if options.output == STANDARD_OUTPUT:
        return [Job(Path(STANDARD_OUTPUT), options.text)]
    if options.input:
        jobs = jobs_of_file(options, synthesizer.makes_audio)
    else:
        jobs = [Job(output_path(options, synthesizer.makes_audio), options.text)]
    inputs: dict[str, Iterable[str | Path | None]] = {
        "--model": [*synthesizer.list_files(), *files_of_checkpoint(options.model)],
        "--input": [options.input],
        "--prompt_audio": [options.prompt_audio],
        "--source_audio": [options.source_audio],
        "--speech_tokens": [options.speech_tokens],
    }
    check_none_is_replaced((path for job in jobs for path in files_of(job, options, synthesizer)), inputs)
    return jobs


def files_of(job: Job, options: Options, synthesizer: Synthesizer) -> list[Path]:
    mel = Path(options.save_mel).expanduser() if options.save_mel else None
    return [path for path in (job.path, tokens_path(job, options, synthesizer), mel) if path]


def what_is_heard(options: Options, synthesizer: Synthesizer) -> dict[str, Any]:
    """All that decides how a line sounds. Files count by their content."""
    decisive = {f"--{name}": value for name, value in asdict(options).items() if name not in NOT_HEARD}
    decisive["--model"] = fingerprint_files(synthesizer.list_files())
    if options.prompt_audio:
        decisive["--prompt_audio"] = fingerprint_files([Path(options.prompt_audio)])
    return decisive


def jobs_of_file(options: Options, has_audio: bool) -> list[Job]:
    folder = Path(options.output or "speech").expanduser()
    if folder.is_file() or folder.suffix.lower() in (".wav", ".json"):
        raise UserError("with --input, --output names a folder")
    texts = Path(options.input or "")
    if texts.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".parquet", *AUDIO_SUFFIXES):
        raise UserError(f"--input: {texts} must be plain text, with nothing on each line but the words to speak")
    jobs = []
    for number, line in read_lines(texts):
        if line.strip():
            options.check_text(line, f"{texts}:{number}: the line")
            jobs.append(Job(folder / f"{number:05d}.{'wav' if has_audio else 'json'}", line.strip()))
    if not jobs:
        raise UserError(f"--input: {texts} has no text")
    return jobs


class Speaker:
    """Carries out the jobs."""

    def __init__(self, options: Options, synthesizer: Synthesizer, makes_sound: bool) -> None:
        self._options = options
        self._synthesizer = synthesizer
        self._makes_sound = makes_sound
        self._progress: Progress | None = None

        prompt_audio = Clip(Path(options.prompt_audio)) if options.prompt_audio else None
        voice = synthesizer.voice(options.speaker, prompt_audio, options.prompt_text, options.cross_lingual)
        self._manner = Manner(voice, options.instruct, options.speed, options.seed)
        self._given_tokens: list[int] = []
        if options.speech_tokens:
            self._given_tokens = read_speech_tokens(Path(options.speech_tokens), synthesizer.source.config)
        elif options.source_audio:
            self._given_tokens = synthesizer.tokenize(Clip(Path(options.source_audio)), "--source_audio")
        synthesizer.set_sampling(options.top_p, options.top_k)
        synthesizer.loaded(for_tokens=options.writes_tokens, for_audio=makes_sound)

    def speak_file(self, jobs: Sequence[Job]) -> None:
        """Goes on where the same command has stopped. Nothing is made until all the names are known to be free."""
        options = self._options
        folder = jobs[0].path.parent
        with resuming(folder, what_is_heard(options, self._synthesizer), options.overwrite, is_folder=True) as progress:
            self._progress = progress
            files = {job: files_of(job, options, self._synthesizer) for job in jobs}
            for job in jobs:
                for path in files[job]:
                    progress.check_free(path, job.text)
            done = {job for job in jobs if all(progress.has_written(path, job.text) for path in files[job])}
            if done:
                print(f"{len(done)} of the {len(jobs)} lines are spoken already")
            by_length = sorted(jobs, key=lambda job: len(job.text))  # A batch takes as long as its longest text.
            for first in range(0, len(jobs), options.batch_size):
                batch = by_length[first : first + options.batch_size]
                if not done.issuperset(batch):  # It runs whole, since its shape decides the last digits.
                    self.speak(batch)

    def speak(self, jobs: Sequence[Job]) -> None:
        spoken: Sequence[Pieces] = [[self._given_tokens]]
        if self._options.writes_tokens:
            spoken = self._synthesizer.write_tokens([job.text for job in jobs], self._manner)
        rendered: Sequence[Rendered | None] = [None] * len(jobs)
        if self._makes_sound:
            rendered = self._synthesizer.render(spoken, self._manner)
        for job, pieces, speech in zip(jobs, spoken, rendered, strict=True):
            self._save(job, list(itertools.chain(*pieces)), speech)

    def stream(self, job: Job) -> None:
        pieces: Iterable[Iterable[int]] = [self._given_tokens]
        if self._options.writes_tokens:
            pieces = self._synthesizer.stream_tokens(job.text, self._manner)
        tokens: list[int] = []

        def noted(piece: Iterable[int]) -> Iterator[int]:
            for token in piece:
                tokens.append(token)
                yield token

        chunks = timed(self._synthesizer.render_stream(map(noted, pieces), self._manner))
        if self._options.output == STANDARD_OUTPUT:
            write_raw(chunks)
        else:
            self._save(job, tokens, Rendered(torch.cat(list(chunks)), SAMPLE_RATE))

    def _writing(self, path: Path, job: Job) -> AbstractContextManager[Path]:
        return self._progress.writing(path, job.text) if self._progress else writing(path, self._options.overwrite)

    def _save(self, job: Job, tokens: list[int], speech: Rendered | None) -> None:
        seconds = len(tokens) / CODES_PER_SECOND
        path = tokens_path(job, self._options, self._synthesizer)
        if path:
            with self._writing(path, job) as draft:
                write_speech_tokens(draft, job.text, tokens, self._synthesizer.source.config)
        if speech:
            seconds = len(speech.samples) / speech.sample_rate
            with self._writing(job.path, job) as draft:
                write_wav(draft, speech.samples, speech.sample_rate)
        if speech and speech.mel is not None and self._options.save_mel:
            with self._writing(Path(self._options.save_mel).expanduser(), job) as draft, draft.open("wb") as file:
                np.save(file, speech.mel.T.contiguous().numpy())
        print(f"Wrote {seconds:.1f} seconds of speech to {job.path}")


def timed(chunks: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    started = time.perf_counter()
    for number, chunk in enumerate(chunks):
        if number == 0:
            print(f"The first audio came after {time.perf_counter() - started:.2f} s", file=sys.stderr)
        yield chunk


def write_raw(chunks: Iterable[torch.Tensor]) -> None:
    """16-bit little-endian mono samples, for a player or a server at the other end of a pipe."""
    if sys.stdout.isatty():
        raise UserError(
            f"--output - writes raw audio. Pipe it into a player, such as: aplay -f S16_LE -r {SAMPLE_RATE}"
        )
    for chunk in chunks:
        sys.stdout.buffer.write((chunk * 32767).round().numpy().astype("<i2").tobytes())
        sys.stdout.buffer.flush()


def main(options: Options) -> None:
    synthesizer = Synthesizer.open(options.model, options.writes_tokens, options.cuda_graph)
    check_against_model(options, synthesizer)
    jobs = plan_jobs(options, synthesizer)
    if not options.input and options.output != STANDARD_OUTPUT:
        for path in files_of(jobs[0], options, synthesizer):
            check_free(path, options.overwrite, "--save_mel" if path.suffix.lower() == ".npy" else "--output")
    speaker = Speaker(options, synthesizer, makes_sound=options.stream or jobs[0].path.suffix.lower() == ".wav")
    with torch.autocast(synthesizer.device.type, torch.bfloat16, enabled=options.precision == "bf16"):
        if options.stream:
            speaker.stream(jobs[0])
        elif options.input:
            speaker.speak_file(jobs)
        else:
            speaker.speak(jobs)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
