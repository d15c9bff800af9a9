"""Reads any training file as prompts to answer, each with the answer that the file has for it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from data_prep.data_warnings import collecting_warnings
from data_prep.llm.columns import Purpose
from data_prep.llm.reader import Reader, Row
from data_prep.llm.records import TextRows
from data_prep.llm.sources import Source
from data_prep.rows import LeftOut
from modeling.llm.rewards import solutions_of
from modeling.llm.template import Message
from trainyard.errors import DataError


@dataclass
class Question:
    place: str
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    """The right answers, if the row has any."""
    columns: dict[str, Any] = field(default_factory=dict)
    """These are for the reward functions."""
    images: list[bytes] = field(default_factory=list)


def read_questions(
    source: Source, renames: Mapping[str, str], text_rows: TextRows, image_folders: list[str] | None
) -> Iterator[Question | LeftOut]:
    """Gives one for each row, in order. With `#N` in the source, those are the first N."""
    files = (replace(source, files={file: shown}) for file, shown in source.files.items())
    rows = itertools.chain.from_iterable(_questions_in(file, renames, text_rows, image_folders) for file in files)
    return itertools.islice(rows, source.count)


def _questions_in(
    file: Source, renames: Mapping[str, str], text_rows: TextRows, image_folders: list[str] | None
) -> Iterator[Question | LeftOut]:
    """Each row is read as SFT would, which finds its answer, and as GRPO would, which needs none."""

    def read(purpose: Purpose) -> list[Row]:
        with collecting_warnings():  # They say what training would not use.
            rows = Reader(renames, text_rows, 0, purpose, (), image_folders=image_folders).read(file)
            return list(itertools.islice(rows, file.count))

    try:
        answered = read("text")
    except DataError:
        answered = []
    try:
        asked = read("prompts")
    except DataError:
        if not answered:
            raise
        asked = []
    return itertools.starmap(_question, itertools.zip_longest(answered, asked))


def _question(answered: Row | None, asked: Row | None) -> Question | LeftOut:
    columns = asked[1].extra if isinstance(asked, tuple) else {}
    if isinstance(answered, tuple) and answered[1].messages:
        place, example = answered
        last = max(index for index, turn in enumerate(example.messages) if turn["role"] == "assistant")
        is_answered = last == len(example.messages) - 1
        if is_answered and last > 0:
            answer = example.messages[last]["content"]
            solutions = solutions_of(columns)
            references = solutions if answer in solutions else [answer]  # The row may list several right answers.
            columns = {"solution": answer, **columns}
            return Question(place, example.messages[:last], example.tools, references, columns, example.images)
    if isinstance(asked, tuple):
        place, example = asked
        is_marked_as_bad = isinstance(answered, LeftOut) and not answered.malformed
        references = [] if is_marked_as_bad else solutions_of(columns)
        return Question(place, example.messages, example.tools, references, columns, example.images)
    if isinstance(answered, tuple) and answered[1].text:
        return Question(answered[0], [{"role": "user", "content": answered[1].text}])
    if isinstance(answered, tuple):
        return asked or LeftOut(answered[0], "the conversation has no turn to answer")
    problem = asked or answered
    assert problem is not None
    return problem
