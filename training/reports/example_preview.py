"""Shows the first training examples as a person reads them: in `preview.jsonl`, and one of them in the console."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile
from PIL import Image

from training.run import Run
from training.task import Audio, Split, Task
from trainyard import atomic_files, run_folder
from trainyard.terminal import printable

logger = logging.getLogger(__name__)
PREVIEWED_EXAMPLES = 100
_RECORD_KEY = "preview_of"
_LONGEST_PRINTED = 1200
Entry = dict[str, Any]
ShowExample = Callable[[dict[str, Any]], Entry]


def preview_examples(run: Run[Any], task: Task) -> None:
    """Every rank must call it. A run without training data shows its evaluation data."""
    split = task.train or task.eval
    assert split is not None

    def write_and_print() -> None:
        # Drawing a hundred pages takes seconds, which a resumed run should not spend again.
        identity = [split.fingerprint, _name(split.rows[0], 0)]
        first = _first_stored(run.path) if run.folder.record.get(_RECORD_KEY) == identity else None
        if first is None or run.options.prepare_only:
            _make_room(run)
            first = write_preview(run.path, split, task.show_example or _plain_fields)[0]
            run.folder.update_record(**{_RECORD_KEY: identity})
        logger.info("%s", printable(_as_text(first, run.path)))

    run.on_main(write_and_print)


def _first_stored(folder: Path) -> Entry | None:
    """None if the user has deleted the file, or saved something else under its name."""
    try:
        with (folder / run_folder.PREVIEW).open(encoding="utf-8") as file:
            entry = json.loads(file.readline())
    except (OSError, ValueError):
        return None
    return entry if isinstance(entry, dict) and "id" in entry else None


def _make_room(run: Run[Any]) -> None:
    """In the folder of a run from before previews existed, these names may be the user's own."""
    if _RECORD_KEY not in run.folder.record:
        for path in (run.path / run_folder.PREVIEW, run.path / run_folder.PREVIEW_FILES):
            if path.exists():
                atomic_files.set_aside(path)
    run.folder.update_record(**{_RECORD_KEY: None})


def write_preview(folder: Path, split: Split, show_example: ShowExample) -> list[Entry]:
    """Pictures and audio are saved under `preview/`, and an entry names them by their path from `folder`."""
    files = folder / run_folder.PREVIEW_FILES
    if files.exists():
        atomic_files.remove_folder(files)
    entries = []
    for position in range(min(PREVIEWED_EXAMPLES, len(split.lengths))):
        row = split.rows[position]
        shown = {"id": _name(row, position), **show_example(row)}
        entries.append({key: _saved(value, folder, f"{position:03d}-{key}") for key, value in shown.items()})
    lines = [json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries]
    atomic_files.write_text(folder / run_folder.PREVIEW, "".join(lines))
    return entries


def _plain_fields(row: dict[str, Any]) -> Entry:
    """Stands in where a task has no `show_example`. Only text and whole numbers mean something by themselves."""
    return {key: value for key, value in row.items() if key != "id" and isinstance(value, str | int)}


def _name(row: dict[str, Any], position: int) -> str:
    return str(row.get("id", position))


def _saved(value: Any, folder: Path, stem: str) -> Any:
    if not isinstance(value, Image.Image | Audio):
        return value
    (folder / run_folder.PREVIEW_FILES).mkdir(exist_ok=True)
    if isinstance(value, Audio):
        name = f"{run_folder.PREVIEW_FILES}/{stem}.wav"
        with (folder / name).open("wb") as file:
            soundfile.write(file, value.samples.float().cpu().numpy(), value.sample_rate, format="WAV")
    else:
        name = f"{run_folder.PREVIEW_FILES}/{stem}.png"
        value.save(folder / name, compress_level=1)  # several times quicker than the default
    return name


def _as_text(entry: Entry, folder: Path) -> str:
    """`marked` is the text with its trained parts in «», so it stands for the entry's other texts."""
    heading = f"The first example is {entry['id']} ({run_folder.PREVIEW} has more)"
    if "marked" in entry:
        if "«" in entry["marked"]:
            heading += ", with the trained tokens in «»"
        return f"{heading}:\n{entry['marked']}"
    lines = [heading]
    for key, value in entry.items():
        if key == "id":
            continue
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if text.startswith(f"{run_folder.PREVIEW_FILES}/000-{key}."):
            text = str(folder / text)
        if len(text) > _LONGEST_PRINTED:
            text = f"{text[:_LONGEST_PRINTED]} [...]"
        lines.append(f"  {key}: {text}")
    return "\n".join(lines)
