from typing import Any

from modeling.graphdoc.heads import GraphDoc
from training.task import Batch, Sums


def assess_labels(classes: list[str], model: GraphDoc, batch: Batch) -> tuple[Sums, list[Any]]:
    sums, choices = model.losses_and_choices(batch)
    pages = []
    for true_classes, of_page in zip(batch["classes"], choices.cpu().split(batch["sizes"]), strict=True):
        predicted_classes = [classes[index] for index in of_page[1:].tolist()]
        pages.append(list(zip(true_classes, predicted_classes, strict=True)))
    return sums, pages
