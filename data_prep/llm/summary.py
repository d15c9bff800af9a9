"""Shows what the model is about to be trained on."""

import itertools
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_prep.llm.collator import sides, trained_mask
from data_prep.pictures import images
from data_prep.prepared import SPLITS

logger = logging.getLogger(__name__)
_LONGEST_RUN = 600
_THUMBNAIL_SIZE = (512, 512)
_REPEATED_TOKEN = re.compile(r"(<[^<>]{1,30}>)\1{3,}")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def marked_text(row: dict[str, Any], tokenizer: Any) -> str:
    """The row as text, with its trained tokens in «». Long stretches lose their middle."""
    pieces = []
    for is_trained, text in _stretches(row, tokenizer):
        if row.get("images"):
            text = _REPEATED_TOKEN.sub(lambda run: f"[{len(run[0]) // len(run[1])} x {run[1]}]", text)
        if len(text) > _LONGEST_RUN:
            text = f"{text[: _LONGEST_RUN // 2]} [...] {text[-_LONGEST_RUN // 2 :]}"
        pieces.append(f"«{text}»" if is_trained else text)
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], "".join(pieces))  # data must not steer the terminal


def show_example(row: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """A line of `preview.jsonl`. It is decoded from the tokens, so it shows what the model gets, and not the file."""
    first, *rejected = sides(row)
    shown: dict[str, Any] = {"text": _decoded(first["tokens"], tokenizer)}
    if first["trained"]:
        shown["trained"] = _trained_text(first, tokenizer)
    marked = marked_text(first, tokenizer)
    if rejected:
        shown["rejected"] = _trained_text(rejected[0], tokenizer)
        marked += f"\n\nis preferred to\n\n{marked_text(rejected[0], tokenizer)}"

    extra = json.loads(row["extra"] or "{}", parse_constant=str)  # NaN is not JSON
    for name in ("label", "margin", "columns"):
        if extra.get(name, {}) != {}:
            shown[name] = extra[name]
            marked += f"\n\n{name}: {json.dumps(extra[name], ensure_ascii=False)[:_LONGEST_RUN]}"
    for number, content in enumerate(row.get("images") or [], 1):
        shown[f"image_{number}"] = image = images.open_shrunk(Path("an image"), math.prod(_THUMBNAIL_SIZE), content)
        image.thumbnail(_THUMBNAIL_SIZE)
    return {**shown, "marked": marked}


def _stretches(row: dict[str, Any], tokenizer: Any) -> Iterator[tuple[bool, str]]:
    """The row's text, cut wherever training starts or stops."""
    tokens = zip(trained_mask(row), row["tokens"], strict=True)
    for is_trained, pairs in itertools.groupby(tokens, lambda pair: pair[0]):
        yield is_trained, _decoded([token for _, token in pairs], tokenizer)


def _trained_text(row: dict[str, Any], tokenizer: Any) -> str:
    return "".join(text for is_trained, text in _stretches(row, tokenizer) if is_trained)


def _decoded(tokens: list[int], tokenizer: Any) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def log_report(report: dict[str, Any]) -> None:
    """Logs the parts of the report that only text data has."""
    for source in report["sources"]:
        if source["rows_not_drawn"] or source["rows_with_repeats"] > source["rows"]:
            logger.info("%(name)s: %(rows_with_repeats)d rows drawn from %(rows)d", source)
    for split in SPLITS:
        if split not in report:
            continue
        trained_tokens = report[split]["trained_tokens"]
        if trained_tokens:
            logger.info("%s: %d examples with %d trained tokens", split, report[split]["examples"], trained_tokens)
        cut = report[split]["cut"]
        if cut:
            first = cut[0]
            logger.warning(
                "%s: %d row(s) were cut. The first is %s: %s", split, len(cut), first["place"], first["reason"]
            )
    if report["other_columns"]:
        logger.info("Other columns: %s", ", ".join(report["other_columns"][:20]))
