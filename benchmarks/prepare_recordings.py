"""Joins 50 Asterisk prompts into one file, cuts it with prepare_recordings.py, and trains on the result.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
python benchmarks/prepare_recordings.py

With --growth true, it instead measures how the cost follows a recording's length and format. That needs no prompts.
"""

import csv
import itertools
import multiprocessing
import random
import re
import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.asterisk import SAMPLE_RATE, Prompt, PromptOptions, read_prompts
from benchmarks.measuring import measure_script, train_for_benchmark
from data_prep.speech.audio import Clip
from modeling.whisper import word_error_rate
from scripts import prepare_recordings
from training.command_line import option, run_command
from trainyard.errors import UserError

PROMPTS = 50
GAP_SECONDS = (0.2, 0.8)
NOISE_DB = -55
TOLERANCE_SECONDS = 0.2
CUE_SECONDS = 3
Gap = tuple[float, float]


@dataclass
class Options(PromptOptions):
    output_dir: str = option("outputs/prepare_recordings", "Must be new, for the time to mean anything")
    asr_model: str = option("openai/whisper-small", "The Whisper model that transcribes")
    seed: int = option(0, "Decides the prompts and the gaps between them")
    growth: bool = option(False, "Measure CPU seconds and peak memory on WAV and MP3, at two lengths")
    minutes: int = option(6, "The shorter length for --growth; the longer one is ten times it", at_least=1)
    sample_rate: int = option(16000, "Of the recordings for --growth")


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


def write_subtitled(path: Path, minutes: int, rate: int) -> None:
    """A humming tone in noise for each cue, with a pause after it."""
    chance = np.random.default_rng(0)
    times = np.arange(CUE_SECONDS * rate) / rate
    is_speech = (times > 0.3) & (times < CUE_SECONDS - 0.3)
    cues = []
    path.parent.mkdir(parents=True)
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for start in range(0, 60 * minutes, CUE_SECONDS):
            hum = 0.3 * np.sin(2 * np.pi * chance.uniform(100, 400) * times) + chance.normal(0, 0.03, len(times))
            file.write(hum * is_speech)
            clocks = [time.strftime("%H:%M:%S", time.gmtime(second)) for second in (start, start + CUE_SECONDS - 1)]
            cues.append(f"{clocks[0]},200 --> {clocks[1]},800\nSecond {start} begins.\n")
    path.with_suffix(".srt").write_text("\n".join(cues))


def cut(recording: Path) -> None:
    corpus = recording.parent / "corpus"
    prepare_recordings.main(prepare_recordings.Options(str(recording), str(corpus)))


def read_segments(recording: Path) -> None:
    """As training reads a table with `start` and `end`, whose rows are shuffled."""
    starts = list(range(0, int(soundfile.info(recording).duration), CUE_SECONDS))
    random.Random(0).shuffle(starts)
    for start in starts:
        clip = Clip(recording, start + 0.2, start + CUE_SECONDS - 0.2)
        clip.read(clip.probe().sample_rate)


def cost_of(work: Callable[[Path], None], recording: Path) -> str:
    """Runs in a new process, after its imports."""
    started = time.process_time()
    work(recording)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{time.process_time() - started:.2f} CPU s, {peak_mb:.0f} MB"


def measure_growth(folder: Path, options: Options) -> None:
    for minutes, suffix in itertools.product((options.minutes, 10 * options.minutes), ("wav", "mp3")):
        recording = folder / f"{minutes}-{suffix}" / f"talk.{suffix}"
        write_subtitled(recording, minutes, options.sample_rate)
        for label, work in {"cutting": cut, "shuffled segments": read_segments}.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cost = process.submit(cost_of, work, recording).result()
            print(f"{minutes} minutes of {suffix.upper()}, {label}: {cost}", flush=True)
        shutil.rmtree(recording.parent)


def main(options: Options) -> None:
    folder = Path(options.output_dir)
    if folder.exists():
        raise UserError("give an --output_dir that is new")
    if options.growth:
        measure_growth(folder, options)
        return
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
    data = {"train_data": folder / "corpus", "max_left_out_share": 1}
    last = train_for_benchmark("train_cosyvoice", None, folder / "run", data)
    print(f"trained on the clips without a doubt, for {last['step']} steps")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
