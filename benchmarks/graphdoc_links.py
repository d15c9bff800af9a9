"""Link F1 of recipes/graphdoc/link.yaml on every fifth FUNSD form, beside linking each answer to its nearest question.

python benchmarks/graphdoc_links.py --data funsd/training_data
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import trainyard
from benchmarks.graphdoc_funsd import link_splits
from benchmarks.measuring import train_for_benchmark
from data_prep.graphdoc.json_formats import from_json, read_json_file
from data_prep.graphdoc.regions import Box, links_of
from modeling.graphdoc.metrics import link_scores
from training.command_line import option, run_command
from trainyard.errors import UserError

Link = tuple[int, int]


@dataclass
class Options:
    data: str = option("", "FUNSD's training_data, with images/ and annotations/", is_path=True)
    output_dir: str = option("outputs/graphdoc_links", "Must be new, for the time to mean anything")
    seed: int = option(42, "Of the training; the split is fixed")


def distance(question: Box, answer: Box) -> float:
    """The gap between the boxes. It is infinite unless the question's centre is to the answer's left or above it."""
    is_left = (question[0] + question[2]) / 2 < answer[0] and question[1] < answer[3]
    is_above = (question[1] + question[3]) / 2 < answer[1] and question[0] < answer[2]
    if not (is_left or is_above):
        return math.inf
    return math.hypot(
        *(max(question[axis] - answer[axis + 2], answer[axis] - question[axis + 2], 0) for axis in (0, 1))
    )


def nearest_questions(boxes: Sequence[Box], labels: Sequence[str | None]) -> list[Link]:
    links = []
    questions = [index for index, label in enumerate(labels) if label == "question"]
    for answer in (index for index, label in enumerate(labels) if label == "answer"):
        gaps = [(distance(boxes[question], boxes[answer]), question) for question in questions]
        gap, question = min(gaps, default=(math.inf, 0))
        if gap < math.inf:
            links.append((question, answer))
    return links


def compare(final: Path, forms: Path) -> None:
    """The rule cannot link a header to its questions, so links from questions to answers are also scored alone."""
    labeller = trainyard.load(final, trainyard.DocumentLabeller)
    pages: dict[tuple[str, str], list[tuple[list[Link], list[Link]]]] = {}
    for path in sorted(forms.glob("*.json")):
        regions = from_json(read_json_file(path)).regions
        boxes = [region.box for region in regions]
        true_labels = [region.label for region in regions]
        result = labeller(path.with_suffix(".png"), [{"text": region.text, "box": region.box} for region in regions])
        labels = [region["label"] for region in result["regions"]]
        truth = links_of(regions)
        found: dict[str, tuple[list[Link], Sequence[str | None]]] = {
            "the model": ([(pair["key_id"], pair["value_id"]) for pair in result["pairs"]], labels),
            "the rule with the model's labels": (nearest_questions(boxes, labels), labels),
            "the rule with the true labels": (nearest_questions(boxes, true_labels), true_labels),
        }
        for name, (links, known_labels) in found.items():
            pages.setdefault(("all links", name), []).append((truth, links))
            answers = (to_answers(truth, true_labels), to_answers(links, known_labels))
            pages.setdefault(("question to answer", name), []).append(answers)
    for (which, name), scored in sorted(pages.items()):
        scores = ", ".join(f"{metric} {value:.3f}" for metric, value in link_scores(scored).items())
        print(f"{which}, {name}: {scores}")


def to_answers(links: list[Link], labels: Sequence[str | None]) -> list[Link]:
    return [(key, value) for key, value in links if (labels[key], labels[value]) == ("question", "answer")]


def main(options: Options) -> None:
    forms = sorted(Path(options.data).glob("annotations/*.json"))
    folder = Path(options.output_dir)
    if not forms or folder.exists():
        raise UserError("give --data, FUNSD's training_data, and an --output_dir that is new")
    link_splits(forms, folder)
    flags = {"train_data": folder / "train", "eval_data": folder / "eval", "seed": options.seed}
    train_for_benchmark("train_graphdoc", "graphdoc/link", folder / "run", flags)
    compare(folder / "run/final", folder / "eval")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
