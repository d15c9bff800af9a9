"""Turns `--model` into a local folder, and checks the options that shape a model without it."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from trainyard.errors import UserError
from trainyard.hub_names import may_be_hub_model


def find_model(
    name: str | Path, wanted_files: Sequence[str], flag: str = "--model", revision: str | None = None
) -> Path:
    """A path as it is, or the download of a hub id. A mistyped path is an error, never a fresh model."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not may_be_hub_model(str(name)):
        raise UserError(f"{flag}: {name} does not exist")
    try:
        return _download(str(name), tuple(wanted_files), revision)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(f"{flag}: {name} {_why_not_downloaded(error, revision)}") from None


def may_hold(name: str | None, file: str) -> bool:
    """Whether `--model` has this file, as far as can be told without the hub. A hub model is taken to have it."""
    if not name:
        return False
    path = Path(name).expanduser()
    return not path.is_dir() or (path / file).is_file()


def hub_revision(name: str | Path, folder: Path) -> str | None:
    """The commit that `find_model` took `folder` from, or None if `name` is a path."""
    return None if Path(name).expanduser().exists() else folder.name


@cache
def _download(hub_id: str, wanted_files: tuple[str, ...], revision: str | None) -> Path:
    """Asks the hub once a run, which also keeps the run on one revision of these files."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(hub_id, allow_patterns=list(wanted_files), revision=revision))


def _why_not_downloaded(error: Exception, revision: str | None) -> str:
    """Never in the error's own words, which may quote the request's headers."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return "is gated. Ask for access on its page of the hub, then log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision} on the hub"
    not_found = "does not exist as a path, nor could the hub give it"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{not_found}. Check the name. If the model is private, log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub cannot be reached"
        return (
            f"{not_found}: {cause}, and files are missing from {constants.HF_HUB_CACHE}. Fetch them on a machine "
            "with a network and the same HF_HOME; for a training script, add --prepare_only true there"
        )
    return f"{not_found} ({type(error).__name__})"


def check_new_shape(model: str | None, shape: Mapping[str, Any]) -> None:
    """`shape` holds the options of a new transformer, by name."""
    given = [name for name, value in shape.items() if value is not None]
    if model and given:
        raise UserError(f"--{given[0]} shapes a new model, so it cannot go with --model")
    width = shape["hidden_size"]
    heads = shape["num_attention_heads"]
    if width and heads and width % (2 * heads):
        raise UserError("--hidden_size must be a multiple of twice --num_attention_heads")
