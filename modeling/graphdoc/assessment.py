"""What a model said of each evaluation page, and the metrics and the report that follow from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from modeling.graphdoc.config import OTHER, REGION_TASKS, GraphDocConfig
from modeling.graphdoc.links import found_links
from modeling.graphdoc.metrics import class_scores, confusion_matrix, entity_scores, link_scores
from trainyard import atomic_files


@dataclass
class AssessedPage:
    """The truth about one evaluation page, and what the model said of it."""

    id: str
    texts: list[str]
    classes: list[tuple[str, str]]
    """The true and the predicted class of each region, or of the page alone."""
    true_links: list[tuple[int, int]] = field(default_factory=list)
    predicted_links: list[tuple[int, int]] = field(default_factory=list)


def assess_pages(
    config: GraphDocConfig, batch: dict[str, Any], class_logits: torch.Tensor, link_logits: torch.Tensor | None
) -> list[AssessedPage]:
    """`class_logits` is [nodes or pages, classes], and `link_logits` is [nodes, candidates]."""
    choices = [config.classes[index] for index in class_logits.argmax(1).tolist()]
    pages = []
    first_node = 0
    for index, size in enumerate(batch["sizes"]):
        nodes = slice(first_node, first_node + size)
        # A page's first node is the global one.
        predicted = choices[nodes][1:] if config.task in REGION_TASKS else [choices[index]]
        classes = list(zip(batch["classes"][index], predicted, strict=True))
        page = AssessedPage(batch["ids"][index], batch["texts"][index], classes)
        if link_logits is not None:
            page.true_links = batch["links"][index]
            page.predicted_links = list(found_links(link_logits[nodes], batch["link_candidates"][nodes], first_node))
        pages.append(page)
        first_node += size
    return pages


def metrics_of(pages: Sequence[AssessedPage], task: str) -> dict[str, float]:
    """Precision, recall and F1: by class, and over all entities and links where the task has them."""
    pairs = [pair for page in pages for pair in page.classes]
    metrics = entity_scores(pairs) if task in REGION_TASKS else {}
    for name, scores in class_scores(pairs).items():
        if name != OTHER or task not in REGION_TASKS:
            metrics.update({f"{metric}_{name}": value for metric, value in scores.items()})
    if task == "link":
        metrics.update(link_scores((page.true_links, page.predicted_links) for page in pages))
    return metrics


def write_report(path: Path, pages: Sequence[AssessedPage], task: str) -> None:
    """Writes the confusion matrix and every error, in place of the last evaluation's."""
    if path.exists() and "confusion_matrix" not in atomic_files.read_object(path):  # It is the user's own.
        atomic_files.set_aside(path)
    pairs = [pair for page in pages for pair in page.classes]
    errors = [{"page": page.id, **error} for page in pages for error in _errors(page, task)]
    report = {"classes": class_scores(pairs), "confusion_matrix": confusion_matrix(pairs), "errors": errors}
    atomic_files.write_json(path, report)


def _errors(page: AssessedPage, task: str) -> Iterator[dict[str, Any]]:
    """Regions are numbered from 1, in the order of their file."""

    def region(index: int) -> dict[str, Any]:
        return {"region": index + 1, "text": page.texts[index] if page.texts else None}

    for index, (truth, prediction) in enumerate(page.classes):
        if truth != prediction:
            yield {**(region(index) if task in REGION_TASKS else {}), "true": truth, "predicted": prediction}
    true_links = set(page.true_links)
    for key, value in sorted(true_links.symmetric_difference(page.predicted_links)):
        yield {"link": "missed" if (key, value) in true_links else "wrong", "key": region(key), "value": region(value)}
