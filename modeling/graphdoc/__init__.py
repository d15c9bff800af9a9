"""GraphDoc: encodes a page as a graph of its text regions. A training script needs only the names here."""

from modeling.graphdoc.assessment import AssessedPage, assess_pages, metrics_of, write_report
from modeling.graphdoc.config import TERMS, GraphDocConfig
from modeling.graphdoc.flops import TrainingFlops
from modeling.graphdoc.folder import GraphDocFolder
from modeling.graphdoc.heads import GraphDoc
from modeling.graphdoc.losses import classification_loss, link_loss, regression_loss

__all__ = [
    "TERMS",
    "AssessedPage",
    "GraphDoc",
    "GraphDocConfig",
    "GraphDocFolder",
    "TrainingFlops",
    "assess_pages",
    "classification_loss",
    "link_loss",
    "metrics_of",
    "regression_loss",
    "write_report",
]
