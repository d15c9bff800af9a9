"""Speaks a text with a trained model: a wav for the built-in codec, else the speech tokens as JSON.

python scripts/synthesize_cosyvoice.py --model outputs/train_cosyvoice/final --text "Hello." --output hello.wav
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from data_prep.rows import BadRow
from data_prep.speech.audio import AUDIO_SUFFIXES, Clip, write_wav
from modeling.cosyvoice.config import CODES_PER_SECOND
from modeling.cosyvoice.folder import ModelFolder
from modeling.cosyvoice.synthesis import speak
from modeling.devices import best_device
from training.command_line import option, run_command
from trainyard import durable
from trainyard.errors import UserError
from trainyard.outputs import check_free, writing
from trainyard.text_files import is_unicode

MAX_TEXT_CHARACTERS = 20_000
MAX_PROMPT_SECONDS = 30


@dataclass
class Options:
    model: str = option("", "A final/ folder, the official folder, or a hub id", is_path=True)
    text: str = option("", "What to say")
    output: str = option("", "The file to write (default: speech.wav, or speech.json for speech tokens)")
    overwrite: bool = option(False, "Replace the output if it exists")
    prompt_audio: str | None = option(None, "A recording whose voice to continue", is_path=True)
    prompt_text: str = option("", "The words of --prompt_audio")
    seed: int = option(0, "Another seed gives another reading", at_least=0, at_most=2**32 - 1)
    top_p: float | None = option(
        None, "Share of the probability to draw from (default: the model's)", at_least=1e-6, at_most=1
    )
    top_k: int | None = option(None, "Most tokens to draw from (default: the model's)", at_least=1)

    def __post_init__(self) -> None:
        if not self.model or not self.text.rpartition("<|endofprompt|>")[2].strip():
            raise UserError("--model and --text are needed")
        if len(self.text) > MAX_TEXT_CHARACTERS or not is_unicode(self.text + self.prompt_text):
            raise UserError(f"--text must be UTF-8, and at most {MAX_TEXT_CHARACTERS:,} characters")
        if bool(self.prompt_audio) != bool(self.prompt_text):
            raise UserError("--prompt_audio and --prompt_text need each other")
        if self.prompt_audio and "<|endofprompt|>" in self.text:
            raise UserError("an instruction in --text takes the prompt's place, so it cannot go with --prompt_audio")


def output_path(options: Options, source: ModelFolder) -> Path:
    path = Path(options.output or ("speech.wav" if source.codec else "speech.json")).expanduser()
    if path.suffix.lower() in AUDIO_SUFFIXES and not source.codec:
        path = path.with_suffix(".json")
        print(f"This model has no built-in codec, so its speech tokens go to {path}", file=sys.stderr)
    if source.codec and path.suffix.lower() not in (".wav", ".json"):
        raise UserError("--output must end in .wav, or in .json for the speech tokens")
    check_free(path, options.overwrite)
    return path


def prompt_tokens(audio: str, source: ModelFolder) -> list[int]:
    tokenizer = source.speech_tokenizer()
    if tokenizer is None:
        raise UserError("--prompt_audio needs a speech tokenizer, and --model has none")
    clip = Clip(Path(audio))
    try:
        if clip.probe().seconds > MAX_PROMPT_SECONDS:
            raise UserError(f"--prompt_audio is longer than {MAX_PROMPT_SECONDS} seconds")
        return tokenizer.encode(clip.read(tokenizer.sample_rate))
    except BadRow as error:
        raise UserError(f"--prompt_audio: {error}") from None


def warn_cut_off(piece: str) -> None:
    advice = "Try another --seed, or train for longer"
    print(f'warning: the speech for "{piece}" did not end, and was cut off. {advice}', file=sys.stderr)


def main(options: Options) -> None:
    source = ModelFolder.open(options.model)
    path = output_path(options, source)
    prompt = prompt_tokens(options.prompt_audio, source) if options.prompt_audio else []
    sampling = source.config.sampling
    source.config.sampling = replace(
        sampling, top_p=options.top_p or sampling.top_p, top_k=options.top_k or sampling.top_k
    )
    model = source.build_model().to(best_device()).eval()
    tokens = speak(model, source.text_tokenizer, options.text, options.seed, options.prompt_text, prompt, warn_cut_off)

    with writing(path) as draft:
        if source.codec and path.suffix.lower() == ".wav":
            write_wav(draft, source.codec.decode(tokens), source.codec.sample_rate)
        else:
            tokenizer = source.config.speech_tokenizer
            durable.write_json(draft, {"text": options.text, "speech_tokenizer": tokenizer, "speech_tokens": tokens})
    print(f"Wrote {len(tokens) / CODES_PER_SECOND:.1f} seconds of speech to {path}")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
