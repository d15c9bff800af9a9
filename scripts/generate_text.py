"""Answers a prompt with a trained language model, answers and scores a file of them, or chats.

python scripts/generate_text.py --model outputs/train_llm/final --prompt "When does the red train leave?"
python scripts/generate_text.py --model outputs/train_llm/final --input held_out.jsonl --output answers.jsonl
"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trainyard.quick_imports

from tqdm import tqdm
from transformers import TextStreamer

from data_prep import images
from data_prep.data_warnings import logging_warnings
from data_prep.llm.columns import parse_renames
from data_prep.llm.questions import Question, read_questions
from data_prep.llm.records import TextRows
from data_prep.llm.row_images import TAG, with_marks
from data_prep.llm.sources import resolve
from data_prep.rows import LeftOut, blaming
from inference.inputs import as_image
from inference.text import Encoded, Generator
from inference.text_scoring import Answer, add_scores, columns_of, mean_scores
from llm_training.reward_functions import RewardFunction
from modeling.llm.template import IMAGE_MARK, Message
from training.command_line import option, run_command
from training.logs import escape_unprintable
from trainyard.errors import UserError
from trainyard.outputs import check_free, writing

BASE = "base"


@dataclass
class Options:
    model: str = option("", "A final/ folder (a model or an adapter), a checkpoint, or a hub id", is_path=True)
    prompt: str | None = option(None, "Without it, each line of standard input is a turn of one chat")
    system: str | None = option(None, "System prompt, or a .txt file (default: the one of the training)")
    template: str | None = option(None, "plain, chatml or a Jinja file (default: the model's)", is_path=True)
    chat: bool | None = option(None, "false continues the prompt as plain text (default: chat if there is a template)")
    output: str | None = option(None, "Also write the answer to this text file. With --input, a .jsonl file")
    overwrite: bool = option(False, "Replace the output if it exists")
    max_new_tokens: int = option(512, "Most tokens in an answer", at_least=1)
    temperature: float = option(0.0, "0 takes the likeliest token each time", at_least=0)
    top_p: float = option(1.0, "Share of the probability to draw from", at_least=1e-6, at_most=1)
    seed: int = option(0, "Another seed gives another sample", at_least=0, at_most=2**32 - 1)
    trust_remote_code: bool = option(False, "Run the Python code that comes with --model")
    input: str | None = option(None, "Rows to answer, in any shape that training reads; NAME#N takes the first N")
    columns: list[str] = option([], "Renames columns of --input, such as question=query")
    txt_rows: TextRows = option("line", "What makes a row of a .txt file")
    skip_bad_rows: bool = option(False, "Give a malformed row a line without a completion, instead of stopping")
    reward_funcs: list[str] = option([], "Also score with these: accuracy, format, ... or file.py:function")
    compare_with: str | None = option(None, "A second model to score, or base for an adapter's own", is_path=True)
    batch_size: int = option(16, "Rows of --input that are answered at once", at_least=1)
    cuda_graph: bool = option(True, "On a GPU, replay each token's kernels for --input from a CUDA graph")
    images: list[str] = option([], "For a vision-language model: they go with the first prompt", is_path=True)
    image_dir: str | None = option(None, "Where the image paths of --input start (default: beside it)", is_path=True)

    def __post_init__(self) -> None:
        if not self.model:
            raise UserError("--model is needed")
        if self.prompt is not None and not self.prompt.strip():
            raise UserError("--prompt is empty")
        if self.chat is False and (self.system or self.template):
            raise UserError("--system and --template do nothing with --chat false")
        if self.input and (self.prompt or self.images):
            raise UserError("--input cannot go with --prompt or --images")
        if not self.input and (self.columns or self.reward_funcs or self.compare_with):
            raise UserError("--columns, --reward_funcs and --compare_with need --input")
        if self.input and not (self.output or "").lower().endswith(".jsonl"):
            raise UserError("--input needs an --output that ends in .jsonl")
        if self.output:
            check_free(Path(self.output).expanduser(), self.overwrite)


def open_generator(options: Options, name: str) -> Generator:
    return Generator(
        name, options.system, options.template, options.chat, options.trust_remote_code, options.cuda_graph
    )


class Speaker:
    """Holds one chat."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._generator = open_generator(options, options.model)
        with blaming("--images"):
            self._images = [as_image(path) for path in options.images]
        self._messages: list[Message] = []

    def answer(self, prompt: str) -> str:
        """Prints the answer as it comes, and returns it."""
        options = self._options
        generator = self._generator
        self._messages.append({"role": "user", "content": prompt})
        with blaming("--images"):
            messages = with_marks(self._messages, len(self._images)) if self._images else self._messages
        encoded = generator.encode(messages, images=self._images)
        streamer = TextStreamer(generator.tokenizer, skip_prompt=True, skip_special_tokens=True)
        seed = options.seed + len(self._messages) // 2  # Each turn draws other numbers.
        new = generator.continue_one(
            encoded, options.max_new_tokens, options.temperature, options.top_p, seed, streamer
        )
        if not generator.has_ended(new):
            print(f"(cut off after {len(new)} tokens)", file=sys.stderr)
        answer = generator.decode(new)
        self._messages.append({"role": "assistant", "content": answer})
        return answer


def typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> " if sys.stdin.isatty() else "").strip()
            if line:
                yield line


def open_generators(options: Options) -> list[Generator]:
    generator = open_generator(options, options.model)
    if not options.compare_with:
        return [generator]
    other = options.compare_with
    if other == BASE:
        if not (generator.source.adapter and generator.source.base_name):
            raise UserError("--compare_with base needs an adapter as --model. For a whole model, name its base")
        other = generator.source.base_name
    try:
        return [generator, open_generator(options, other)]
    except UserError as error:
        raise UserError(str(error).replace("--model", "--compare_with", 1)) from None


def read_rows(options: Options, generators: list[Generator]) -> list[Question | LeftOut]:
    """Every row is checked against every model before any weights are loaded."""
    with logging_warnings():
        source = resolve(options.input or "", "eval")
    output = Path(options.output or "").expanduser().resolve()
    if any(Path(file).resolve() == output for file in source.files):
        raise UserError("--output is one of the files of --input. Choose another")
    image_folders = list(filter(None, [options.image_dir])) if generators[0].source.takes_images else None
    rows: list[Question | LeftOut] = []
    for row in read_questions(source, parse_renames(options.columns, "prompts"), options.txt_rows, image_folders):
        if isinstance(row, Question):
            try:
                for generator in generators:
                    encode(generator, row)
            except UserError as error:
                row = LeftOut(row.place, str(error))
        if isinstance(row, LeftOut) and not options.skip_bad_rows:
            raise UserError(f"{row.place}: {row.reason}. To go on without such rows, add --skip_bad_rows true")
        rows.append(row)
    if not any(isinstance(row, Question) for row in rows):
        raise UserError(f"--input: {options.input} has no row to answer")
    return rows


def encode(generator: Generator, question: Question) -> Encoded:
    pictures = [images.open_image(Path("an image"), content=content) for content in question.images]
    return generator.encode(question.messages, question.tools, pictures)


def completions_of(
    options: Options, generator: Generator, questions: list[Question]
) -> Iterator[tuple[int, list[int]]]:
    """Gives each with the index of its question. Those with images are answered one at a time."""
    sampling = (options.max_new_tokens, options.temperature, options.top_p)
    plain = [index for index, question in enumerate(questions) if not question.images]
    prompts = [encode(generator, questions[index]).tokens for index in plain]
    for position, tokens in generator.complete(prompts, *sampling, options.seed, options.batch_size):
        yield plain[position], tokens
    for index, question in enumerate(questions):
        if question.images:
            yield index, generator.continue_one(encode(generator, question), *sampling, options.seed + index)


def answer_all(options: Options, generator: Generator, questions: list[Question]) -> list[Answer]:
    coming = completions_of(options, generator, questions)
    completions = dict(tqdm(coming, "Answering", total=len(questions), disable=None))
    in_order = [completions[index] for index in range(len(questions))]
    return [Answer(generator.decode(tokens), tokens, generator.has_ended(tokens)) for tokens in in_order]


def result_line(question: Question, answers: tuple[Answer, ...]) -> dict[str, Any]:
    messages = [{**turn, "content": turn["content"].replace(IMAGE_MARK, TAG)} for turn in question.messages]
    line: dict[str, Any] = {"place": question.place, "prompt": messages if messages[1:] else messages[0]["content"]}
    if question.references:
        line["reference"] = question.references if question.references[1:] else question.references[0]
    for prefix, answer in zip(("", "compared_"), answers, strict=False):
        fields = {"completion": answer.text, "cut_off": not answer.has_ended, **answer.scores}
        line.update({prefix + name: value for name, value in fields.items()})
    return line


def write_lines(path: Path, rows: list[Question | LeftOut], by_model: list[list[Answer]]) -> None:
    answers_by_row = zip(*by_model, strict=True)
    with writing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            if isinstance(row, LeftOut):
                line = {"place": row.place, "completion": None, "error": row.reason}
            else:
                line = result_line(row, next(answers_by_row))
            print(json.dumps(line, ensure_ascii=False), file=file)


def answer_file(options: Options) -> None:
    rewards = [RewardFunction.find(name) for name in options.reward_funcs]
    generators = open_generators(options)
    rows = read_rows(options, generators)
    questions = [row for row in rows if isinstance(row, Question)]
    with_reference = sum(bool(question.references) for question in questions)
    for reward in rewards:
        reward.check_columns(columns_of(questions))
    if "accuracy" in options.reward_funcs and not with_reference:
        raise UserError("the accuracy reward needs an answer or a solution. Name yours with --columns NAME=answer")

    by_model = []
    while generators:  # Each model is let go before the next is loaded.
        by_model.append(answer_all(options, generators.pop(0), questions))
    try:
        for answers in by_model:
            add_scores(questions, answers, rewards, options.max_new_tokens)
    finally:  # A reward function that fails must not cost the completions.
        write_lines(Path(options.output or "").expanduser(), rows, by_model)

    print(f"Wrote {len(questions)} completions for {len(rows)} rows to {options.output}")
    print(f"{with_reference} of them have a reference")
    for name, answers in zip((options.model, options.compare_with), by_model, strict=False):
        scores = [f"{score} {mean:.4f}" for score, mean in mean_scores(answers).items()]
        cut_off = sum(not answer.has_ended for answer in answers)
        print(f"{name}: {', '.join([*scores, f'{cut_off} cut off'])}")


def main(options: Options) -> None:
    escape_unprintable()
    if options.input:
        answer_file(options)
        return
    speaker = Speaker(options)
    answers = []
    prompts = [options.prompt] if options.prompt else typed_lines()
    for prompt in prompts:
        answers.append(speaker.answer(prompt))
        if options.output:
            with writing(Path(options.output).expanduser()) as draft:
                draft.write_text("\n".join(answers) + "\n", encoding="utf-8")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
