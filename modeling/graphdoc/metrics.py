"""Entity F1, with one region per entity."""

from collections import Counter
from collections.abc import Iterable

from modeling.graphdoc.config import OTHER


def entity_scores(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Scores pairs of a true and a predicted class. The class `other` is no entity."""
    counts = Counter(pairs)
    true: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for (truth, prediction), count in counts.items():
        true[truth] += count
        predicted[prediction] += count
    del true[OTHER]
    del predicted[OTHER]
    right = sum(counts[name, name] for name in true)
    return {
        "f1": 2 * right / max(true.total() + predicted.total(), 1),
        "precision": right / max(predicted.total(), 1),
        "recall": right / max(true.total(), 1),
        **{f"f1_{name}": 2 * counts[name, name] / (true[name] + predicted[name]) for name in sorted(true)},
    }
