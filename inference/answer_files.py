"""The file that generate_text.py writes for `--input`: a line of JSON for each row."""

import json
from pathlib import Path
from typing import Any

from data_prep.llm.chat.template import IMAGE_MARK
from data_prep.llm.questions import Question
from data_prep.llm.row_images import TAG
from data_prep.rows import LeftOut
from inference.text_scoring import Answer
from trainyard.outputs import writing


def write_answers(path: Path, rows: list[Question | LeftOut], by_model: list[list[Answer]], overwrite: bool) -> None:
    answers_by_row = zip(*by_model, strict=True)
    with writing(path, overwrite) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            if isinstance(row, LeftOut):
                line = {"place": row.place, "completion": None, "error": row.reason}
            else:
                line = _line_of(row, next(answers_by_row))
            print(json.dumps(line, ensure_ascii=False), file=file)


def _line_of(question: Question, answers: tuple[Answer, ...]) -> dict[str, Any]:
    messages = [{**turn, "content": turn["content"].replace(IMAGE_MARK, TAG)} for turn in question.messages]
    line: dict[str, Any] = {"place": question.place, "prompt": messages if messages[1:] else messages[0]["content"]}
    if question.references:
        line["reference"] = question.references if question.references[1:] else question.references[0]
    for prefix, answer in zip(("", "compared_"), answers, strict=False):
        fields = {"completion": answer.text, "cut_off": not answer.has_ended, **answer.scores}
        line.update({prefix + name: value for name, value in fields.items()})
    return line
