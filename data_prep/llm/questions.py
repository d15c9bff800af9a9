"""Reads any training file as prompts to answer, each with the answer that the file has for it."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from data_prep.data_warnings import collecting_warnings, logging_warnings, warn
from data_prep.llm.chat.template import Message
from data_prep.llm.columns import Purpose, parse_renames
from data_prep.llm.reader import Reader, Row
from data_prep.llm.records import TextRows
from data_prep.llm.solutions import solutions_of
from data_prep.llm.sources import Source, holds_answers, resolve
from data_prep.rows import LeftOut
from trainyard.errors import DataError, UserError
from trainyard.outputs import explained


@dataclass
class Question:
    place: str
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    """The right answers, if the row has any."""
    columns: dict[str, Any] = field(default_factory=dict)
    """These are for the reward functions."""
    images: list[Path] = field(default_factory=list)
    """Copies that are named after their content. The images of all rows would not fit into memory."""


def read_questions(
    name: str, columns: list[str], text_rows: TextRows, image_folders: list[str] | None, copies: Path, output: Path
) -> list[Question | LeftOut]:
    """Gives one for each row of `--input`, in order, or for the first N of `NAME#N`. Images go to `copies`."""
    renames = parse_renames(columns, "prompts")
    with logging_warnings():
        source = _without_answers(resolve(name, "eval"))
        if any(Path(file).resolve() == output.resolve() for file in source.files):
            raise UserError("--output is one of the files of --input. Choose another")
        files = [replace(source, files={file: shown}) for file, shown in source.files.items()]
        by_file = (_questions_in(file, renames, text_rows, image_folders, copies) for file in files)
        return list(itertools.islice(itertools.chain.from_iterable(by_file), source.count))


def _without_answers(source: Source) -> Source:
    """A model must not be scored against its own earlier answers, unless their file is what the user named."""
    if Path(source.name).expanduser().is_file():
        return source
    answers = [file for file in source.files if holds_answers(Path(file))]
    for file in answers:
        warn(file, "it holds answers that generate_text wrote, so it is not read")
    return replace(source, files={file: shown for file, shown in source.files.items() if file not in answers})


def _questions_in(
    file: Source, renames: Mapping[str, str], text_rows: TextRows, image_folders: list[str] | None, copies: Path
) -> Iterator[Question | LeftOut]:
    """Each row is read as SFT would, which finds its answer, and as GRPO would, which needs none."""
    images_by_row: dict[int, list[Path]] = {}

    def without_images(index: int, row: Row) -> Row:
        if isinstance(row, LeftOut) or not row[1].images:
            return row
        place, example = row
        images_by_row[index] = [_copy_of(content, copies) for content in example.images]
        return place, replace(example, images=[])

    def read(purpose: Purpose) -> list[Row]:
        with collecting_warnings():  # They say what training would not use.
            rows = Reader(renames, text_rows, 0, purpose, (), image_folders=image_folders).read(file)
            return [without_images(index, row) for index, row in enumerate(itertools.islice(rows, file.count))]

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
    for index, row in enumerate(itertools.starmap(_question, itertools.zip_longest(answered, asked))):
        yield row if isinstance(row, LeftOut) else replace(row, images=images_by_row.get(index, []))


def _copy_of(content: bytes, folder: Path) -> Path:
    copy = folder / hashlib.sha256(content).hexdigest()
    with explained(copy):
        if not copy.exists():
            copy.write_bytes(content)
    return copy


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
            return Question(place, example.messages[:last], example.tools, references, columns)
    if isinstance(asked, tuple):
        place, example = asked
        is_marked_as_bad = isinstance(answered, LeftOut) and not answered.malformed
        references = [] if is_marked_as_bad else solutions_of(columns)
        return Question(place, example.messages, example.tools, references, columns)
    if isinstance(answered, tuple) and answered[1].text:
        return Question(answered[0], [{"role": "user", "content": answered[1].text}])
    if isinstance(answered, tuple):
        return asked or LeftOut(answered[0], "the conversation has no turn to answer")
    problem = asked or answered
    assert problem is not None
    return problem
