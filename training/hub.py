"""Uploads to the Hugging Face Hub. The token is read by `huggingface_hub` alone, and never passes through here."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from training.options import TrainingOptions
from trainyard.errors import ExplainedError, UserError

logger = logging.getLogger(__name__)


def create_repository(options: TrainingOptions) -> str:
    """Called before training, so that a missing login does not show only at the end. Returns the full id."""
    name = options.hub_model_id or Path(options.output_dir).name
    with _explained(UserError, f"--push_to_hub cannot use {name}. Check --hub_model_id, and set HF_TOKEN or log in"):
        repository = HfApi().create_repo(name, private=options.hub_private_repo, exist_ok=True).repo_id
        HfApi().auth_check(repository, write=True)  # the call above is content with a repository that it can read
    return repository


def upload(repository: str, folder: Path, step: int, subfolder: str | None = None) -> None:
    with _explained(ExplainedError, f"could not upload step {step} to {repository}"):
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder,
            path_in_repo=subfolder,
            commit_message=f"Step {step}",
            delete_patterns="*" if subfolder else None,  # another layout writes other shard names
        )
    logger.info("Uploaded step %d to %s/%s", step, repository, subfolder or "")


@contextmanager
def _explained(kind: type[ExplainedError], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        # A malformed token comes back inside the complaint about its header.
        cause = re.sub(r"(Bearer\s+|hf_)\S+", "[token]", " ".join(str(error).split()))
        raise kind(f"{message}: {cause}") from None
