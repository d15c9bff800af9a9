"""Joins 50 Asterisk prompts into one file, cuts it with prepare_recordings.py, and trains on the result as it lies.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
python benchmarks/prepare_recordings.py
"""

import csv
import itertools
import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.asterisk import SAMPLE_RATE, Prompt, PromptOptions, read_prompts
from benchmarks.measuring import measure_script, train_for_benchmark
from modeling.whisper import word_error_rate
from training.command_line import option, run_command
from trainyard.errors import UserError

PROMPTS = 50
GAP_SECONDS = (0.2, 0.8)
NOISE_DB = -55
TOLERANCE_SECONDS = 0.2
Gap = tuple[float, float]


@dataclass
class Options(PromptOptions):
    output_dir: str = option("outputs/prepare_recordings", "Must be new, for the time to mean anything")
    asr_model: str = option("openai/whisper-small", "The Whisper model that transcribes")
    seed: int = option(0, "Decides the prompts and the gaps between them")


def join(prompts: list[Prompt], path: Path, chance: random.Random) -> list[Gap]:
    """With a random gap after each prompt, and faint noise throughout, so that no pause is digital silence."""
    pieces = []
    gaps = []
    position = 0
    for prompt in prompts:
        gap = round(chance.uniform(*GAP_SECONDS) * SAMPLE_RATE)
        pieces += [prompt.samples / 32768, np.zeros(gap)]
        position += len(prompt.samples) + gap
        gaps.append(((position - gap) / SAMPLE_RATE, position / SAMPLE_RATE))
    noise = np.random.default_rng(0).normal(0, 10 ** (NOISE_DB / 20), position)
    soundfile.write(path, np.concatenate(pieces) + noise, SAMPLE_RATE)
    return gaps[:-1]


def overlap(first: Gap, second: Gap) -> bool:
    return first[0] - TOLERANCE_SECONDS <= second[1] and second[0] - TOLERANCE_SECONDS <= first[1]


def report(table: Path, prompts: list[Prompt], gaps: list[Gap]) -> None:
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    times = [[int(number) / 1000 for number in re.findall(r"[0-9]{8}", row["audio"])] for row in rows]
    cuts = [(earlier[1], later[0]) for earlier, later in itertools.pairwise(times)]
    found = sum(any(overlap(gap, cut) for cut in cuts) for gap in gaps)
    further = sum(not any(overlap(gap, cut) for gap in gaps) for cut in cuts)
    print(f"{found} of {len(gaps)} boundaries found, and {further} more cuts at pauses inside prompts")
    error_rate = word_error_rate([" ".join(each.text for each in prompts)], [" ".join(row["text"] for row in rows)])
    print(
        f"word error rate {error_rate:.1%}; {sum(bool(row['doubt']) for row in rows)} of {len(rows)} clips have a doubt"
    )


def main(options: Options) -> None:
    folder = Path(options.output_dir)
    if folder.exists():
        raise UserError("give an --output_dir that is new")
    chance = random.Random(options.seed)
    prompts = chance.sample(read_prompts(options.sounds, options.transcripts), PROMPTS)
    (folder / "long").mkdir(parents=True)
    gaps = join(prompts, folder / "long/prompts.wav", chance)

    flags = {
        "input": folder / "long",
        "output": folder / "corpus",
        "asr_model": options.asr_model,
        "asr_language": "en",
    }
    measure_script(f"cutting and transcribing {gaps[-1][1]:.0f} s", "prepare_recordings", flags)
    report(folder / "corpus/metadata.csv", prompts, gaps)
    last = train_for_benchmark("train_cosyvoice", None, folder / "run", {"train_data": folder / "corpus"})
    print(f"trained on the folder as it lies, for {last['step']} steps")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
