"""Lets a checkpoint stand wherever a finished model is used."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from exporting.request import Request
from trainyard.errors import UserError
from trainyard.run_folder import is_checkpoint


def as_model(name: str, trust_remote_code: bool = False) -> str:
    """A checkpoint is exported into a temporary folder, which lasts as long as the process. Other names stay."""
    if not is_checkpoint(name):
        return name
    path = Path(name).expanduser().resolve()
    return _exported(path, path.stat().st_mtime_ns, trust_remote_code)


def as_starting_model(name: str, is_only_evaluated: bool, trust_remote_code: bool = False) -> str:
    """A run reads its --model again at each resume, while a checkpoint may be removed at any time."""
    if is_checkpoint(name) and not is_only_evaluated:
        raise UserError(
            f"{name} is a checkpoint. To start a new run from its weights, make a model of it with export_model.py. "
            "To go on with its run, give it as --resume_from_checkpoint"
        )
    return as_model(name, trust_remote_code)


@cache
def _exported(checkpoint: Path, _changed_at: int, trust_remote_code: bool) -> str:
    from exporting.checkpoints import export_checkpoints  # It loads parts of every model.

    folder = tempfile.mkdtemp(prefix=f"trainyard-{checkpoint.name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    export_checkpoints([checkpoint], Request(trust_remote_code=trust_remote_code), Path(folder))
    return folder
