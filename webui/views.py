"""All the HTML of the page. Whatever comes from a user or a file goes through `text`."""

import base64
import html
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from webui.runs import Run, shortened
from webui.words import Words

MOST_COMPARED = 7
_MEDIA_TYPES = {".png": "image/png", ".wav": "audio/wav"}
_LISTED_ROWS = 50


def text(value: object) -> str:
    """Also inert in Gradio's templates."""
    escaped = html.escape(str(value).encode(errors="replace").decode())
    return escaped.replace("{", "&#123;").replace("$", "&#36;").replace("`", "&#96;")


def notice(message: object, kind: str = "plain") -> str:
    if not message:
        return ""
    role = "alert" if kind == "failed" else "status"
    return f'<div class="notice {kind}" role="{role}">{text(message)}</div>'


def console(output: str) -> str:
    return f"<div class='console'><pre>{text(output.rstrip())}</pre></div>" if output.strip() else ""


def _table(header: Iterable[str], rows: Iterable[str]) -> str:
    titles = "".join(f"<th>{text(name)}</th>" for name in header)
    return f"<table class='listing'><tr>{titles}</tr>{''.join(rows)}</table>"


def _cells(*contents: str) -> str:
    return "".join(f"<td>{content}</td>" for content in contents)


def _steps(run: Run) -> str:
    step = run.status.get("step", 0)
    total = run.status.get("max_steps")
    return f'<progress value="{text(step)}" max="{text(total)}"></progress> {text(step)}/{text(total)}' if total else ""


def _time_left(run: Run) -> str:
    seconds = run.status.get("seconds_left")
    if run.state != "running" or not isinstance(seconds, int):
        return ""
    return f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"


def _state(run: Run, words: Words) -> str:
    return f'<span class="state {run.state}">{text(words(run.state))}</span>'


def run_list(runs: Sequence[Run], words: Words) -> str:
    rows = (
        f'<tr data-run="{text(run.name)}">'
        + _cells(
            f'<a href="#run">{text(run.name)}</a>',
            text(run.script),
            _state(run, words),
            _steps(run),
            _time_left(run),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run.first_started_at)),
            text(shortened(run.message, 160)) if run.state == "failed" else "",
        )
        + "</tr>"
        for run in runs
    )
    header = map(words, ("Run", "Script", "State", "Steps", "Time left", "Started", "Cause"))
    return _table(header, rows) if runs else notice(words("No runs yet. Start one in another tab."))


def run_summary(run: Run, words: Words) -> str:
    time_left = _time_left(run)
    left = f"{words('Time left')} {time_left}" if time_left else ""
    parts = (_state(run, words), _steps(run), text(left), f"<code>{text(run.folder)}</code>")
    spans = "".join(f"<span>{part}</span>" for part in parts if part)
    return f"<div class='summary'>{spans}</div>" + notice(run.message, run.state)


def media(items: Mapping[str, tuple[str, bytes]]) -> str:
    """Inline, so that the server needs no route to files."""
    figures = []
    for name, (media_type, content) in items.items():
        source = f'src="data:{media_type};base64,{base64.b64encode(content).decode()}"'
        if media_type.startswith("image"):
            shown = f'<img {source} alt="{text(name)}">'
        else:
            shown = f"<audio controls {source}></audio>"
        figures.append(f"<figure><figcaption>{text(name)}</figcaption>{shown}</figure>")
    return f"<div class='media'>{''.join(figures)}</div>"


def results(folder: Path) -> str:
    """What a script wrote there, up to a few files."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())[:12]
    shown = {path.name: (_MEDIA_TYPES[path.suffix], path.read_bytes()) for path in files if path.suffix in _MEDIA_TYPES}
    return media(shown) + "".join(
        f"<details><summary>{text(path.name)}</summary>{console(path.read_text(encoding='utf-8')[:20_000])}</details>"
        for path in files
        if path.suffix == ".json"
    )


def data_report(report: Mapping[str, Any], words: Words) -> str:
    splits = {name: report[name] for name in ("train", "eval") if name in report}
    if not splits:
        return ""
    header = map(words, ("Split", "Rows read", "Kept", "Left out", "Shortest", "Median", "Longest"))
    counts = _table(header, (_counts_of(name, split) for name, split in splits.items()))
    remarks = [row for split in splits.values() for key in ("left_out", "cut", "notes") for row in split.get(key, [])]
    return counts + _remarks(remarks, words)


def _counts_of(name: str, split: Mapping[str, Any]) -> str:
    lengths = [split["lengths"].get(key, "") for key in ("min", "median", "max")]
    values = [name, split["rows_read"], split["rows_kept"], len(split["left_out"]), *lengths]
    return f"<tr>{_cells(*map(text, values))}</tr>"


def _remarks(remarks: Sequence[Mapping[str, Any]], words: Words) -> str:
    if not remarks:
        return ""
    listed = remarks[:_LISTED_ROWS]
    header = (words("Place"), f"{words('Remark')} ({len(listed)}/{len(remarks)})")
    rows = (f"<tr>{_cells(text(row['place']), text(row.get('reason') or row.get('note')))}</tr>" for row in listed)
    return _table(header, rows)
