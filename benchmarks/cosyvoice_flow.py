"""Trains recipes/cosyvoice/flow_small.yaml on the Asterisk prompts, and compares its mels with the codec's decoding.

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
python benchmarks/cosyvoice_flow.py
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import soxr
import torch

from benchmarks.asterisk import PromptOptions, write_splits
from benchmarks.measuring import train_for_benchmark
from data_prep.speech.audio import Clip
from inference.cosyvoice.flow_sampling import make_mels
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.flow.config import SAMPLE_RATE
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.speakers import read_voices
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options(PromptOptions):
    output_dir: str = option("outputs/cosyvoice_flow", "Must be new, for the time to mean anything")


def compare(final: Path, clips: list[Path]) -> None:
    """The error is the mean absolute difference from the recording's log-mel, over all frames and bins."""
    parts = Parts.open(final)
    flow = parts.load_flow().eval()
    codec = MelCodec.load(final)
    (voice,) = read_voices(final).values()
    errors = defaultdict(list)
    for path in clips:
        recorded = Clip(path).read(SAMPLE_RATE)
        tokens = codec.encode(Clip(path).read(codec.sample_rate))
        decoded = torch.from_numpy(soxr.resample(codec.decode(tokens).numpy(), codec.sample_rate, SAMPLE_RATE))
        (made,) = make_mels(flow, [tokens], voice.flow)
        wanted = parts.mel.log_mel(recorded)
        mels = {
            "the codec's decoding": parts.mel.log_mel(decoded),
            # The tokens do not hold the loudness, so this is told something that the flow has to guess.
            "the same at the recording's loudness": parts.mel.log_mel(decoded * recorded.std() / decoded.std()),
            "the flow's mel": made,
            "the flow's mel through Griffin-Lim": parts.mel.log_mel(parts.mel.griffin_lim(made)),
        }
        for name, mel in mels.items():
            errors[name].append((mel[: len(wanted)] - wanted).abs())
    means = {name: torch.cat(differences).mean().item() for name, differences in errors.items()}
    baseline = means["the codec's decoding"]
    for name, mean in means.items():
        print(f"{name}: {mean:.3f} ({mean / baseline - 1:+.1%}), on {len(clips)} held-out prompts")


def main(options: Options) -> None:
    folder = Path(options.output_dir)
    if folder.exists():
        raise UserError("give an --output_dir that is new")
    train, held_out = write_splits(options, folder)
    flags = {"train_data": train, "eval_data": held_out}
    train_for_benchmark("train_cosyvoice_flow", "cosyvoice/flow_small", folder / "run", flags)
    compare(folder / "run/final", sorted(held_out.rglob("*.wav")))


if __name__ == "__main__":
    run_command(Options, main, __doc__)
