"""The files that a command reads, which none of its outputs may replace."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trainyard.errors import UserError
from trainyard.run_folder import EXPORT_KIT, is_checkpoint


def files_of_model(weights: Path, patterns: Sequence[str]) -> list[Path]:
    """`weights` is the model's folder, or a file in it. What else the user keeps there does not count."""
    folder = weights if weights.is_dir() else weights.parent
    found = {weights, *(path for pattern in patterns for path in folder.glob(pattern))}
    return sorted(path for path in found if path.is_file())


def files_of_checkpoint(name: str) -> list[Path]:
    """None unless `name` is a checkpoint."""
    if not is_checkpoint(name):
        return []
    checkpoint = Path(name).expanduser().resolve()
    return [*checkpoint.rglob("*"), *(checkpoint.parent / EXPORT_KIT).rglob("*")]


def check_none_is_replaced(outputs: Iterable[Path], inputs: Mapping[str, Iterable[str | Path | None]]) -> None:
    """`inputs` go by their flags. No option allows this, since the command could then never be repeated."""
    paths = ((flag, Path(file).expanduser()) for flag, files in inputs.items() for file in files if file)
    flags = {_identity(path): flag for flag, path in paths if path.is_file()}
    for output in outputs:
        if output.is_file() and (flag := flags.get(_identity(output))):
            raise UserError(f"{output} would be replaced, but {flag} reads it. Choose another name for the output")


def _identity(file: Path) -> tuple[int, int]:
    """The same under every name and link."""
    status = file.stat()
    return status.st_dev, status.st_ino
