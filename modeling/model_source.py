"""Turns `--model` into a local folder, and checks the options that shape a model without it."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from trainyard.errors import UserError


def find_model(name: str | Path, wanted_files: Sequence[str], flag: str = "--model") -> Path:
    """A path as it is, or the download of a hub id. A mistyped path is an error, never a fresh model."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.parent.exists():
        raise UserError(f"{flag}: {name} does not exist")
    try:
        return _download(str(name), tuple(wanted_files))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        cause = type(error).__name__  # its text may quote the request's headers
        raise UserError(f"{flag}: {name} does not exist as a path, nor could the hub give it ({cause})") from None


@cache
def _download(hub_id: str, wanted_files: tuple[str, ...]) -> Path:
    """Asks the hub once a run, which also keeps the run on one revision of these files."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(hub_id, allow_patterns=list(wanted_files)))


def check_new_shape(model: str | None, shape: Mapping[str, Any]) -> None:
    """`shape` holds the options of a new transformer, by name."""
    if model and (ignored := [name for name, value in shape.items() if value is not None]):
        raise UserError(f"--{ignored[0]} shapes a new model, so it cannot go with --model")
    width, heads = shape["hidden_size"], shape["num_attention_heads"]
    if width and heads and width % (2 * heads):
        raise UserError("--hidden_size must be a multiple of twice --num_attention_heads")
