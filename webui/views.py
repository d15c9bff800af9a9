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
    return (
        f'<div class="notice {kind}" role="{"alert" if kind == "failed" else "status"}">{text(message)}</div>'
        if message
        else ""
    )


def console(output: str) -> str:
    return f"<div class='console'><pre>{text(output.rstrip())}</pre></div>" if output.strip() else ""


def _table(header: Iterable[str], rows: Iterable[str]) -> str:
    return (
        f"<table class='listing'><tr>{''.join(f'<th>{text(name)}</th>' for name in header)}</tr>{''.join(rows)}</table>"
    )


def _cells(*contents: str) -> str:
    return "".join(f"<td>{content}</td>" for content in contents)


def _steps(run: Run) -> str:
    step, total = run.status.get("step", 0), run.status.get("max_steps")
    return f'<progress value="{text(step)}" max="{text(total)}"></progress> {text(step)}/{text(total)}' if total else ""


def _time_left(run: Run) -> str:
    if run.state != "running" or not isinstance(seconds := run.status.get("seconds_left"), int):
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
    left = f"{words('Time left')} {left}" if (left := _time_left(run)) else ""
    parts = (_state(run, words), _steps(run), text(left), f"<code>{text(run.folder)}</code>")
    return f"<div class='summary'>{''.join(f'<span>{part}</span>' for part in parts if part)}</div>" + notice(
        run.message, run.state
    )


def media(items: Mapping[str, tuple[str, bytes]]) -> str:
    """Inline, so that the server needs no route to files."""
    figures = []
    for name, (media_type, content) in items.items():
        source = f'src="data:{media_type};base64,{base64.b64encode(content).decode()}"'
        shown = (
            f'<img {source} alt="{text(name)}">'
            if media_type.startswith("image")
            else f"<audio controls {source}></audio>"
        )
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
    counts = (
        _cells(
            name,
            *map(
                text,
                (
                    own["rows_read"],
                    own["rows_kept"],
                    len(own["left_out"]),
                    *(own["lengths"].get(key, "") for key in ("min", "median", "max")),
                ),
            ),
        )
        for name, own in splits.items()
    )
    header = map(words, ("Split", "Rows read", "Kept", "Left out", "Shortest", "Median", "Longest"))
    rows = [row for own in splits.values() for key in ("left_out", "cut", "notes") for row in own.get(key, [])]
    remarks = (
        f"<tr>{_cells(text(row['place']), text(row.get('reason') or row.get('note')))}</tr>"
        for row in rows[:_LISTED_ROWS]
    )
    listed = (
        _table((words("Place"), f"{words('Remark')} ({min(len(rows), _LISTED_ROWS)}/{len(rows)})"), remarks)
        if rows
        else ""
    )
    return _table(header, (f"<tr>{cells}</tr>" for cells in counts)) + listed if splits else ""
