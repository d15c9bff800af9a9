"""Entity F1 with one region per entity, link F1, and the confusion of classes."""

from collections import Counter
from collections.abc import Collection, Iterable

from modeling.graphdoc.config import OTHER

Links = Collection[tuple[int, int]]


def entity_scores(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Scores pairs of a true and a predicted class. The class `other` is no entity."""
    pairs = list(pairs)
    true = sum(truth != OTHER for truth, _ in pairs)
    predicted = sum(prediction != OTHER for _, prediction in pairs)
    right = sum(truth == prediction != OTHER for truth, prediction in pairs)
    class_f1 = {f"f1_{name}": scores["f1"] for name, scores in class_scores(pairs).items() if name != OTHER}
    return {**_scores(right, true, predicted), **class_f1}


def class_scores(pairs: Iterable[tuple[str, str]]) -> dict[str, dict[str, float]]:
    """Gives the F1, the precision and the recall of each class that is true somewhere."""
    pairs = list(pairs)
    true = Counter(truth for truth, _ in pairs)
    predicted = Counter(prediction for _, prediction in pairs)
    right = Counter(truth for truth, prediction in pairs if truth == prediction)
    return {name: _scores(right[name], true[name], predicted[name]) for name in sorted(true)}


def link_scores(pages: Iterable[tuple[Links, Links]]) -> dict[str, float]:
    """Scores each page's true and predicted links. A link is right if both its key and its value are."""
    right = true = predicted = 0
    for true_links, predicted_links in pages:
        right += len(set(true_links) & set(predicted_links))
        true += len(true_links)
        predicted += len(predicted_links)
    return {f"link_{name}": value for name, value in _scores(right, true, predicted).items()}


def confusion_matrix(pairs: Iterable[tuple[str, str]]) -> dict[str, dict[str, int]]:
    """Counts by the true class, and then by the predicted one."""
    counts = Counter(pairs)
    names = sorted({name for pair in counts for name in pair})
    return {truth: {prediction: counts[truth, prediction] for prediction in names} for truth in names}


def _scores(right: int, true: int, predicted: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(true + predicted, 1),
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
    }
