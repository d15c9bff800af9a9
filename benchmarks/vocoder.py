"""Trains recipes/cosyvoice/vocoder_small.yaml on the Asterisk prompts, and prints how its held-out mel error falls.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
python benchmarks/vocoder.py
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.asterisk import PromptOptions, write_splits
from benchmarks.measuring import train_for_benchmark
from data_prep.speech.audio import Clip
from inference.vocoding import vocode
from modeling.cosyvoice.parts import Parts
from training.command_line import option, run_command
from trainyard.errors import UserError
from trainyard.run_folder import METRICS


@dataclass
class Options(PromptOptions):
    output_dir: str = option("outputs/vocoder", "Must be new, for the time to mean anything")


def compare_with_griffin_lim(final: Path, clips: list[Path]) -> None:
    parts = Parts.open(final)
    vocoder = parts.load_vocoder().eval()
    scale = vocoder.config.loss_mel
    for name, to_audio in {
        "the vocoder": lambda mel: vocode(vocoder, mel),
        "Griffin-Lim": parts.mel.griffin_lim,
    }.items():
        errors = []
        for path in clips:
            recorded = Clip(path).read(scale.sample_rate)
            rebuilt = to_audio(parts.mel.log_mel(recorded))
            errors.append((scale.log_mel(rebuilt) - scale.log_mel(recorded)).abs())
        print(f"{name}, on {len(clips)} whole held-out prompts: {torch.cat(errors).mean():.3f}")


def main(options: Options) -> None:
    folder = Path(options.output_dir)
    if folder.exists():
        raise UserError("give an --output_dir that is new")
    train, held_out = write_splits(options, folder)
    flags = {"train_data": train, "eval_data": held_out}
    train_for_benchmark("train_vocoder", "cosyvoice/vocoder_small", folder / "run", flags)
    for record in map(json.loads, (folder / "run" / METRICS).read_text().splitlines()):
        if "eval_mel_error" in record:
            print(
                f"step {record['step']}: mel error {record['eval_mel_error']:.3f}, F0 {record['eval_f0_loss']:.1f} Hz"
            )
    compare_with_griffin_lim(folder / "run/final", sorted(held_out.rglob("*.wav")))


if __name__ == "__main__":
    run_command(Options, main, __doc__)
