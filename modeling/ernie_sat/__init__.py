"""ERNIE-SAT: fills in masked mel frames from the other frames and the aligned phones."""

from modeling.ernie_sat.config import ErnieSatConfig, Features, Stack
from modeling.ernie_sat.flops import training_flops
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.losses import masked_l1_loss, phone_loss
from modeling.ernie_sat.model import ErnieSat

__all__ = [
    "ErnieSat",
    "ErnieSatConfig",
    "ErnieSatFolder",
    "Features",
    "Stack",
    "masked_l1_loss",
    "phone_loss",
    "training_flops",
]
