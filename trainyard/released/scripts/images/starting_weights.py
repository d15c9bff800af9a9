from functools import partial
from pathlib import Path
from typing import Any

from modeling.image_backbone import BackboneConfig, check_imagenet_file
from training.frozen_weights import check_unless_resuming, fingerprint_frozen
from training.run import Run


def check_backbone_weights(run: Run[Any], backbone: BackboneConfig | None, file: Path | None) -> None:
    if backbone and file:
        check_unless_resuming(run, partial(check_imagenet_file, backbone, file))
