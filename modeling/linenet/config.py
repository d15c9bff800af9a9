"""The settings that define a LineNet model. The short names are L-CNN's."""

import math
from dataclasses import dataclass, field

from modeling.image_backbone import STRIDE, BackboneConfig


@dataclass
class Sampling:
    """The most candidates of each kind that an image gives the verifier in training."""

    n_stc_posl: int = 300
    n_stc_negl: int = 40
    n_dyn_posl: int = 300
    n_dyn_negl: int = 80
    n_dyn_othr: int = 600


@dataclass
class Detection:
    n_dyn_junc: int = 300
    """The most junctions of an image, in training too."""
    eval_junc_thres: float = 0.008
    verified_pairs: int = 3000
    """0 for all."""
    n_out_line: int = 2500


@dataclass
class LineNetConfig:
    """The shape of the network, and how it picks its candidates."""

    backbone: BackboneConfig
    image_width: int = 512
    image_height: int = 512
    dim_loi: int = 128
    dim_fc: int = 1024
    n_pts0: int = 32
    n_pts1: int = 8
    use_cood: float = 0.0
    use_slop: float = 0.0
    box_branch: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    detection: Detection = field(default_factory=Detection)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.image_width, self.image_height

    @property
    def extent(self) -> tuple[float, float]:
        """The image's width and height in cells."""
        return self.image_width / STRIDE, self.image_height / STRIDE

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns. The last of each may reach past the image."""
        return math.ceil(self.image_height / STRIDE), math.ceil(self.image_width / STRIDE)
