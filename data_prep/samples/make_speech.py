"""Makes the built-in speech sample anew: station announcements, spoken by espeak-ng, which must be installed."""

import io
import itertools
import subprocess
from pathlib import Path

import soundfile
import soxr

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


if __name__ == "__main__":
    main()
