"""Tells the id of a model on the hub from a mistyped path."""

import re
from pathlib import Path

from trainyard import run_folder

_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_MODEL_OF_A_RUN = re.compile(rf"{run_folder.FINAL}|checkpoint-\d+")


def may_be_hub_model(name: str) -> bool:
    """For a name that is no existing path. A local folder called like the owner, such as `Qwen/`, decides nothing.

    What can only mean a run is never asked of the hub, where a stranger's model could have that name.
    """
    if not _OWNER_AND_NAME.fullmatch(name):
        return False
    owner, model = name.split("/")
    means_a_run = owner == "outputs" or _MODEL_OF_A_RUN.fullmatch(model)
    return not (means_a_run and Path(owner).is_dir())
