"""LineNet: finds junctions, then verifies the segments between them. Points are (x, y) in cells of a stride-4 grid.

A training script needs only the names here.
"""

from modeling.linenet.assessment import match_detections
from modeling.linenet.boxes import BOX_TERMS, check_box_branch_can_run
from modeling.linenet.config import LineNetConfig
from modeling.linenet.flops import TrainingFlops
from modeling.linenet.folder import LineNetFolder
from modeling.linenet.losses import candidate_losses, heatmap_loss, offset_loss
from modeling.linenet.metrics import wireframe_scores
from modeling.linenet.model import LineNet, Prediction

__all__ = [
    "BOX_TERMS",
    "LineNet",
    "LineNetConfig",
    "LineNetFolder",
    "Prediction",
    "TrainingFlops",
    "candidate_losses",
    "check_box_branch_can_run",
    "heatmap_loss",
    "match_detections",
    "offset_loss",
    "wireframe_scores",
]
