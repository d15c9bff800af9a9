"""What the `final/` folders of our own architectures share: a versioned `config.json`, and `model.safetensors`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from trainyard.errors import UserError
from trainyard.text_files import read_text

CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def holds(folder: Path, model_type: str) -> bool:
    return (folder / CONFIG).is_file() and model_type in read_text(folder / CONFIG)


def hint_at_final(path: Path) -> str:
    return f" Did you mean {path / 'final'}?" if (path / "final").is_dir() else ""


@contextmanager
def explained_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception for a damaged file
        raise UserError(f"--model: a file in {folder} is damaged: {error!r}") from None


def read_config(folder: Path, model_type: str, format_version: int) -> dict[str, Any]:
    if not holds(folder, model_type):
        kind = model_type.removeprefix("trainyard_")
        raise UserError(f"--model: {folder} is not the final/ of a {kind} run.{hint_at_final(folder)}")
    try:
        stored = json.loads(read_text(folder / CONFIG))
    except json.JSONDecodeError as error:
        raise UserError(f"{folder / CONFIG}:{error.lineno}: not JSON: {error.msg}") from None
    if stored.pop("format_version", 0) > format_version:
        raise UserError(f"--model: {folder} was made by a newer Trainyard: upgrade")
    if not (folder / WEIGHTS).is_file():
        raise UserError(f"--model: {folder} lacks {WEIGHTS}")
    del stored["model_type"]
    return stored


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise UserError(f"--model: {path} is damaged: {error}") from None


def load_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor], optional: tuple[str, ...] = ()) -> None:
    """Strict, except for names that start with one of `optional`: heads that a run may add or drop."""
    wanted_shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    stored_shapes = {name: list(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(wanted_shapes.keys() | stored_shapes.keys()):
        wanted = wanted_shapes.get(name)
        stored = stored_shapes.get(name)
        if stored != wanted and not (name.startswith(optional) and None in (stored, wanted)):
            raise UserError(f"--model: its weights do not fit its config: {name} is {stored}, and should be {wanted}")
    model.load_state_dict(weights, strict=False)


def write(
    folder: Path, model_type: str, format_version: int, config: Mapping[str, Any], weights: Mapping[str, torch.Tensor]
) -> None:
    stored = {"model_type": model_type, "format_version": format_version, **config}
    (folder / CONFIG).write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / WEIGHTS)
    (folder / WEIGHTS).chmod((folder / CONFIG).stat().st_mode)  # safetensors ignores the umask
