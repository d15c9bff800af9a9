"""sAP of LineNet on held-out drawn scenes or, with --data, on York Urban beside OpenCV's LSD.

python benchmarks/linenet_quality.py
pip install opencv-python-headless; python benchmarks/linenet_quality.py --data yorkurban
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import train_for_benchmark
from data_prep.linenet.sample import write_scenes
from modeling.linenet.metrics import average_precisions, match_segments
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options:
    data: str | None = option(None, "A folder with images/, train.json and valid.json", is_path=True)
    output_dir: str = option("outputs/linenet_quality", "Must be new, for the time to mean anything")


def lsd_precisions(folder: Path) -> list[float]:
    """Its segments are ranked by length."""
    import cv2

    matches = []
    for record in json.loads((folder / "valid.json").read_text()):
        grey = cv2.imread(str(folder / "images" / record["filename"]), cv2.IMREAD_GRAYSCALE)
        assert grey is not None
        found, size = cv2.createLineSegmentDetector().detect(grey)[0].reshape(-1, 2, 2), grey.shape[::-1]
        lengths = np.linalg.norm(found[:, 1] - found[:, 0], axis=1)
        matches.append(match_segments(found / size, lengths, np.reshape(record["lines"], (-1, 2, 2)) / size))
    return average_precisions(matches)


def main(options: Options) -> None:
    if (folder := Path(options.output_dir)).exists():
        raise UserError("give an --output_dir that is new")
    if options.data:
        print("LSD: sAP5/10/15 {:.1f} / {:.1f} / {:.1f}".format(*lsd_precisions(Path(options.data))), flush=True)
        last = train_for_benchmark("train_linenet", "linenet/small", folder, {"train_data": options.data})
    else:
        write_scenes(folder / "held_out", 200, seed=1)  # the built-in ones have seed 0
        last = train_for_benchmark("train_linenet", None, folder / "scenes", {"eval_data": folder / "held_out"})
    figures = " / ".join(f"{last[f'eval_sap{threshold}']:.1f}" for threshold in (5, 10, 15))
    print(f"LineNet: sAP5/10/15 {figures}, junction mAP {last['eval_junction_map']:.1f}")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
