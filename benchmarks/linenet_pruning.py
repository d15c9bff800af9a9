"""What pruning pairs by the line map saves and costs, beside verifying all of them.

python benchmarks/linenet_pruning.py --model outputs/linenet_quality/final --data yorkurban/valid.json
"""

import resource
import statistics
import time
from dataclasses import dataclass

import torch

from data_prep.linenet.collator import opened
from data_prep.linenet.prepare import DataSettings, prepare
from data_prep.prepared import PreparedData
from modeling.linenet.folder import LineNetFolder
from modeling.linenet.metrics import average_precisions, match_segments
from training.command_line import option, run_command


@dataclass
class Options:
    model: str = option("", "The final/ of a run", is_path=True)
    data: str = option("", "Labelled images that it has not trained on", is_path=True)
    repeats: int = option(3, "Times over the images", at_least=1)


@torch.no_grad()
def main(options: Options) -> None:
    model = LineNetFolder.open(options.model).build_model().eval()
    config = model.config
    data = PreparedData.open(prepare(DataSettings([], [options.data], image_size=config.image_size), None, None))
    assert data.eval
    examples = [opened(row, config) for row in data.eval.rows]
    for pairs in (config.detection.verified_pairs, 0):
        config.detection.verified_pairs, seconds = pairs, []
        for _ in range(options.repeats):
            started = time.perf_counter()
            found = [model.detect(model(torch.from_numpy(pixels)[None]))[0] for pixels, _ in examples]
            seconds.append((time.perf_counter() - started) / len(examples))
        matches = [
            match_segments(own.segments.numpy() / config.extent, own.scores.numpy(), truth)
            for own, (_, truth) in zip(found, examples, strict=True)
        ]
        print(
            f"{pairs or 'all'} pairs of {statistics.mean(len(own.junctions.cells) for own in found):.0f} junctions: "
            f"{1000 * statistics.median(seconds):.0f} ms an image, sAP10 {average_precisions(matches)[1]:.2f}, "
            f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
        )


if __name__ == "__main__":
    run_command(Options, main, __doc__)
