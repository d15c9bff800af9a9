"""Makes the built-in speech sample anew: station announcements, spoken by espeak-ng, which must be installed."""

import io
import itertools
import subprocess
from pathlib import Path

import soundfile
import soxr

from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.alignment import in_frames, with_named_pauses
from data_prep.speech.audio import Clip
from modeling.ernie_sat.config import Features

SAMPLE_RATE = 16000
FOLDER = Path(__file__).parent / "speech"
TRAINS = ("red", "blue", "green", "night", "morning", "last")
EVENTS = ("leaves from", "arrives at", "is waiting at")
TRACKS = ("one", "two", "three", "four", "five", "six", "seven", "eight")


def main() -> None:
    (FOLDER / "wavs").mkdir(parents=True, exist_ok=True)
    lines = []
    for index, (train, event, track) in enumerate(itertools.product(TRAINS, EVENTS, TRACKS)):
        name, text = f"{index:03d}", f"The {train} train {event} track {track}."
        spoken = subprocess.run(["espeak-ng", "-v", "en-us", "-z", "--stdout", text], capture_output=True, check=True)
        samples, rate = soundfile.read(io.BytesIO(spoken.stdout), dtype="float32")
        samples = 0.8 * soxr.resample(samples, rate, SAMPLE_RATE)
        soundfile.write(FOLDER / "wavs" / f"{name}.ogg", samples, SAMPLE_RATE, compression_level=0.9)
        lines.append(f"{name}|{text}\n")
    (FOLDER / "metadata.csv").write_text("".join(lines))
    write_durations()


def write_durations() -> None:
    """For ERNIE-SAT, so that its demo needs no aligner."""
    aligner, lines = Aligner(), []
    for line in (FOLDER / "metadata.csv").read_text().splitlines():
        name, text = line.split("|")
        phones = aligner.align(Clip(FOLDER / "wavs" / f"{name}.ogg"), text).phones
        timed = with_named_pauses(in_frames(phones, Features()))
        lines.append(f"{name}|espeak|{' '.join(f'{phone} {frames}' for phone, frames in timed)}\n")
    (FOLDER / "durations.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
