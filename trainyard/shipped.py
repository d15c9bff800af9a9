"""Finds the scripts, recipes and DeepSpeed files that come with Trainyard, in a checkout or an installed wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parent


def shipped_names(folder: str, suffix: str) -> list[str]:
    base = ROOT / folder
    return sorted(path.relative_to(base).with_suffix("").as_posix() for path in base.rglob(f"*{suffix}"))


def find_file(name: str, folder: str, suffix: str) -> Path | None:
    """The user's own file, or else the shipped one: `zero2`, `zero2.json` and `ds_configs/zero2.json` all find it."""
    own = Path(name).expanduser()
    if own.is_file():
        return own.absolute()
    short_name = name.removeprefix(f"{folder}/").removesuffix(suffix)
    return ROOT / folder / (short_name + suffix) if short_name in shipped_names(folder, suffix) else None
