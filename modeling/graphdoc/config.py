"""The settings that define a GraphDoc model."""

from dataclasses import dataclass, field

from modeling.image_backbone import BackboneConfig

FRAME = 512
"""Boxes are whole numbers on a page that is stretched to this width and height."""
OTHER = "other"
REGION_TASKS = ("label", "link")
"""These give each region a class."""
TERMS = ("mlm", "mvm", "lcl", "dtc", "bdp")
"""The terms of the pre-training loss."""


@dataclass
class GraphDocConfig:
    """The shape of the network, and the heads that it has. The defaults are the published model's."""

    sentence_encoders: list[str]
    """`ngrams`, or the name of a folder in `final/`."""
    sentence_size: int
    hidden_size: int = 768
    layers: int = 12
    heads: int = 12
    intermediate_size: int = 3072
    neighbours: int = 36
    dropout: float = 0.1
    backbone: BackboneConfig | None = None
    image_size: int = FRAME
    task: str = "pretrain"
    terms: list[str] = field(default_factory=lambda: ["mlm"])
    """The pre-training terms that have a head."""
    classes: list[str] = field(default_factory=list)
    """Of regions for the tasks `label` and `link`, and of pages otherwise."""
