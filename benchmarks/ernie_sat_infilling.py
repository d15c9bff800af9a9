"""Trains recipes/ernie_sat/small.yaml on the Asterisk prompts, and compares its filled-in frames with two baselines.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
python benchmarks/ernie_sat_infilling.py
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.asterisk import PromptOptions, read_prompts
from benchmarks.measuring import train_for_benchmark
from data_prep.ernie_sat.masking import Collator, Masking, log_mel_of
from data_prep.prepared import open_splits
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.model import pack
from training.command_line import option, run_command
from trainyard.errors import UserError

MASKS_PER_UTTERANCE = 5


@dataclass
class Options(PromptOptions):
    output_dir: str = option("outputs/ernie_sat_infilling", "Must be new, for the time to mean anything")


def convert(options: Options, corpus: Path) -> None:
    for prompt in read_prompts(options.sounds, options.transcripts):
        prompt.write(corpus)


def interpolated(speech: torch.Tensor, masked: torch.Tensor) -> torch.Tensor:
    frames, kept = np.arange(len(speech)), (~masked).numpy()
    return torch.tensor(np.stack([np.interp(frames, frames[kept], bin_[kept]) for bin_ in speech.numpy().T], axis=1))


@torch.no_grad()
def compare(run: Path) -> None:
    source = ErnieSatFolder.open(run / "final")
    train, held_out = open_splits(next((run / "cache").glob("ernie_sat-*")))
    assert train and held_out
    frames_of = defaultdict(list)
    for row in train.rows:
        parts = source.statistics.standardise(log_mel_of(row)).split(row["durations"])
        for phone, frames in zip(row["phones"], parts, strict=True):
            frames_of[phone].append(frames)
    means = {phone: torch.cat(frames).mean(0) for phone, frames in frames_of.items()}

    model, collator = source.build_model().eval(), Collator(source, Masking())
    errors: Counter[str] = Counter()
    generator, values = np.random.default_rng(0), 0
    for row in [*held_out.rows] * MASKS_PER_UTTERANCE:
        utterance = collator.mask(row, generator)
        speech, masked = utterance.speech, utterance.masked_frames
        by_phone = torch.stack([means.get(phone, torch.zeros(speech.shape[1])) for phone in row["phones"]])
        guesses = {
            "the model": model(pack([utterance]))[0][-1],
            "linear interpolation": interpolated(speech, masked),
            "each phone's mean frame": by_phone.repeat_interleave(utterance.durations, dim=0),
        }
        errors.update({name: (guess - speech)[masked].abs().sum().item() for name, guess in guesses.items()})
        values += speech[masked].numel()
    print(f"L1 per standardised bin of the masked frames, on {len(held_out.rows)} held-out utterances:")
    for name, error in errors.items():
        margin = f"; the model is {1 - errors['the model'] / error:.1%} below" if name != "the model" else ""
        print(f"  {name}: {error / values:.4f}{margin}")


def main(options: Options) -> None:
    folder = Path(options.output_dir)
    if folder.exists() or not Path(options.sounds).is_dir():
        raise UserError("give --sounds, a folder of prompts, and an --output_dir that is new")
    convert(options, folder / "corpus")
    flags = {"train_data": folder / "corpus", "eval_ratio": 0.1, "on_bad_rows": "skip"}
    train_for_benchmark("train_ernie_sat", "ernie_sat/small", folder / "run", flags)
    compare(folder / "run")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
