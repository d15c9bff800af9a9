"""Answers the rows of a file in batches, and writes a line of JSON for each."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_prep.llm.chat.template import IMAGE_MARK
from data_prep.llm.questions import Question
from data_prep.llm.row_images import TAG
from data_prep.rows import LeftOut
from inference.text import Decoding, Encoded, Generator
from inference.text_scoring import Answer
from trainyard.errors import UserError
from trainyard.outputs import Progress, writing


def checked(row: Question | LeftOut, generators: list[Generator], skips_bad_rows: bool) -> Question | LeftOut:
    """Every row is checked against every model before any weights are loaded."""
    if isinstance(row, Question):
        try:
            for generator in generators:
                generator.encode(row.messages, row.tools, row.images)
        except UserError as error:
            row = LeftOut(row.place, str(error))
    if isinstance(row, LeftOut) and not skips_bad_rows:
        raise UserError(f"{row.place}: {row.reason}. To go on without such rows, add --on_bad_rows skip")
    return row


def answer_all(
    generator: Generator,
    questions: list[Question],
    decoding: Decoding,
    batch_size: int,
    progress: Progress,
    model_number: int,
) -> list[Answer]:
    """Keeps each batch in `progress`, and goes on after the answers that are there."""
    keys = [f"{model_number}/{index}" for index in range(len(questions))]
    done = {index for index, key in enumerate(keys) if key in progress.results}
    if done:
        print(f"Going on: {len(done)} of {len(keys)} rows are answered")
    with tqdm(desc="Answering", total=len(keys), initial=len(done), disable=None) as bar:
        for batch in _new_answers(generator, questions, decoding, batch_size, done):
            progress.add({keys[index]: asdict(answer) for index, answer in batch.items()})
            bar.update(len(batch))
    return [Answer(**progress.results[key]) for key in keys]


def _new_answers(
    generator: Generator, questions: list[Question], decoding: Decoding, batch_size: int, done: set[int]
) -> Iterator[dict[int, Answer]]:
    """Gives a batch at a time, by the questions' indices. Those with images are answered one at a time."""

    def answer_of(prompt: Encoded, tokens: list[int]) -> Answer:
        return Answer(generator.decode(tokens), tokens, generator.has_ended(tokens), prompt.opens_thought)

    sampling = (decoding.max_new_tokens, decoding.temperature, decoding.top_p)
    plain = [index for index, question in enumerate(questions) if not question.images]
    prompts = [generator.encode(questions[index].messages, questions[index].tools) for index in plain]
    skipped = {position for position, index in enumerate(plain) if index in done}
    tokens = [prompt.tokens for prompt in prompts]
    for batch in generator.complete(tokens, *sampling, decoding.seed, batch_size, skipped):
        yield {plain[position]: answer_of(prompts[position], new) for position, new in batch.items()}
    for index, question in enumerate(questions):
        if question.images and index not in done:
            prompt = generator.encode(question.messages, question.tools, question.images)
            yield {index: answer_of(prompt, generator.continue_one(prompt, *sampling, decoding.seed + index))}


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
