"""Trains recipes/cosyvoice/small.yaml on spoken digits, and counts the generated clips that Whisper hears right.

python benchmarks/cosyvoice_digits.py --recordings free-spoken-digit-dataset/recordings
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from data_prep.speech.audio import Clip
from inference.cosyvoice.synthesis import speak
from modeling.cosyvoice.folder import CosyVoiceFolder
from training.command_line import option, run_command
from trainyard.errors import UserError
from trainyard.shipped import ROOT

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
LISTENER, LISTENER_RATE = "openai/whisper-tiny", 16000


@dataclass
class Options:
    recordings: str = option("", "The Free Spoken Digit Dataset's folder of DIGIT_SPEAKER_N.wav", is_path=True)
    output_dir: str = option("outputs/cosyvoice_digits", "Must be new, for the time to mean anything")
    clips_per_digit: int = option(10, "Clips that the listener hears, of each kind", at_least=1)
    seed: int = option(0, "Decides the generated clips and the recordings that they are compared with")


class Listener:
    """Chooses the digit whose spellings (`seven`, `Seven`, `7`) are likeliest as Whisper's first word."""

    def __init__(self) -> None:
        self._processor = WhisperProcessor.from_pretrained(LISTENER)
        self._model = WhisperForConditionalGeneration.from_pretrained(LISTENER).eval()
        tokenizer = self._processor.tokenizer
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        self._prompt = torch.tensor([tokenizer.convert_tokens_to_ids(prompt)])
        self._spellings = []
        for digit, word in enumerate(WORDS):
            encoded = [tokenizer.encode(f" {form}", add_special_tokens=False) for form in (word, word.title(), digit)]
            self._spellings.append([tokens[0] for tokens in encoded if len(tokens) == 1])

    @torch.no_grad()
    def hear(self, samples: torch.Tensor) -> int:
        features = self._processor(samples.numpy(), sampling_rate=LISTENER_RATE, return_tensors="pt").input_features
        logits = self._model(features, decoder_input_ids=self._prompt).logits[0, -1]
        return int(torch.stack([logits[tokens].logsumexp(0) for tokens in self._spellings]).argmax())

    def report(self, name: str, clips: list[tuple[int, torch.Tensor]]) -> None:
        misses = Counter(WORDS[digit] for digit, samples in clips if self.hear(samples) != digit)
        print(f"{name}: {len(clips) - misses.total()} of {len(clips)} heard right; missed {dict(misses)}", flush=True)


def train(recordings: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    rows = [json.dumps({"audio": str(path), "text": WORDS[int(path.name[0])]}) for path in recordings]
    (folder / "digits.jsonl").write_text("\n".join(rows) + "\n")
    flags = [
        "--train_data",
        str(folder / "digits.jsonl"),
        "--output_dir",
        str(folder),
        "--cache_dir",
        str(folder / "cache"),
    ]
    started = time.monotonic()
    script, recipe = ROOT / "scripts/train_cosyvoice.py", ROOT / "recipes/cosyvoice/small.yaml"
    subprocess.run([sys.executable, str(script), "--config", str(recipe), *flags], check=True)
    print(f"preparation and training: {(time.monotonic() - started) / 60:.1f} minutes", flush=True)


def main(options: Options) -> None:
    recordings, folder = sorted(Path(options.recordings).glob("[0-9]_*.wav")), Path(options.output_dir)
    if not recordings or folder.exists():
        raise UserError("give --recordings, a folder of DIGIT_SPEAKER_N.wav, and an --output_dir that is new")
    train(recordings, folder)
    source = CosyVoiceFolder.open(folder / "final")
    model, codec, listener = source.build_model().eval(), source.codec, Listener()
    assert codec is not None and codec.sample_rate == LISTENER_RATE

    chance = random.Random(options.seed)
    generated, real = [], []
    for digit, word in enumerate(WORDS):
        for path in chance.sample([path for path in recordings if path.name[0] == str(digit)], options.clips_per_digit):
            real.append((digit, Clip(path).read(LISTENER_RATE)))
            generated.append((digit, codec.decode(speak(model, source.text_tokenizer, word, chance.getrandbits(32)))))
    listener.report("generated", generated)
    listener.report("recordings through the codec", [(digit, codec.decode(codec.encode(clip))) for digit, clip in real])
    listener.report("recordings", real)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
