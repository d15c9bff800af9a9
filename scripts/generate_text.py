"""Answers a prompt with a trained language model, answers and scores a file of them, or chats.

python scripts/generate_text.py --model outputs/train_llm/final --prompt "When does the red train leave?"
python scripts/generate_text.py --model outputs/train_llm/final --input held_out.jsonl --output answers.jsonl
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import trainyard.quick_imports

from tqdm import tqdm
from transformers import TextStreamer

from data_prep.data_warnings import logging_warnings
from data_prep.llm.chat.template import Message
from data_prep.llm.columns import parse_renames
from data_prep.llm.questions import Question, read_questions, without_answers
from data_prep.llm.records import TextRows
from data_prep.llm.row_images import with_marks
from data_prep.llm.sources import resolve
from data_prep.rows import LeftOut, blaming
from exporting.dependencies import check_spares_models, fingerprint_model
from inference.answer_files import write_answers
from inference.text import Encoded, Generator
from inference.text_scoring import Answer, add_scores, columns_of, mean_scores
from llm_training.generation.reward_functions import RewardFunction
from training.command_line import option, run_command
from trainyard.errors import UserError
from trainyard.logs import escape_unprintable
from trainyard.outputs import Progress, check_free, resuming, writing

BASE = "base"
_DECIDING_OPTIONS = ("max_new_tokens", "temperature", "top_p", "seed")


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
            check_free(self.output_path, self.overwrite)
            check_spares_models([self.output_path], filter(None, [self.model, self.compare_with]))

    @property
    def output_path(self) -> Path:
        return Path(self.output or "").expanduser()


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
            self._images = [self._generator.open_picture(path) for path in options.images]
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


def read_rows(options: Options, takes_images: bool, scratch: Path) -> list[Question | LeftOut]:
    image_folders = list(filter(None, [options.image_dir])) if takes_images else None
    renames = parse_renames(options.columns, "prompts")
    output = options.output_path.resolve()
    with logging_warnings():
        source = without_answers(resolve(options.input or "", "eval"))
        if any(Path(file).resolve() == output for file in source.files):
            raise UserError("--output is one of the files of --input. Choose another")
        return list(read_questions(source, renames, options.txt_rows, image_folders, scratch))


def checked(options: Options, generators: list[Generator], row: Question | LeftOut) -> Question | LeftOut:
    """Every row is checked against every model before any weights are loaded."""
    if isinstance(row, Question):
        try:
            for generator in generators:
                generator.encode(row.messages, row.tools, row.images)
        except UserError as error:
            row = LeftOut(row.place, str(error))
    if isinstance(row, LeftOut) and not options.skip_bad_rows:
        raise UserError(f"{row.place}: {row.reason}. To go on without such rows, add --skip_bad_rows true")
    return row


def job_of(options: Options, generators: list[Generator], questions: list[Question]) -> dict[str, Any]:
    """All that decides the completions. The scores are worked out afterwards, and the batch size changes nothing."""
    job = {f"--{name}": getattr(options, name) for name in _DECIDING_OPTIONS}
    job["--model"] = fingerprint_model(options.model)
    job["--compare_with"] = options.compare_with
    if options.compare_with not in (None, BASE):
        job["--compare_with"] = fingerprint_model(options.compare_with)
    job["the revisions of hub models"] = [generator.source.revisions for generator in generators]
    job["the chat template or --system"] = [generator.template_source for generator in generators]
    digest = hashlib.sha256()
    for question in questions:
        digest.update(json.dumps([question.messages, question.tools, [file.name for file in question.images]]).encode())
    job["--input"] = digest.hexdigest()
    return job


def new_answers(
    options: Options, generator: Generator, questions: list[Question], done: set[int]
) -> Iterator[dict[int, Answer]]:
    """Gives a batch at a time, by the questions' indices. Those with images are answered one at a time."""

    def answer_of(prompt: Encoded, tokens: list[int]) -> Answer:
        return Answer(generator.decode(tokens), tokens, generator.has_ended(tokens), prompt.opens_thought)

    sampling = (options.max_new_tokens, options.temperature, options.top_p)
    plain = [index for index, question in enumerate(questions) if not question.images]
    prompts = [generator.encode(questions[index].messages, questions[index].tools) for index in plain]
    skipped = {position for position, index in enumerate(plain) if index in done}
    tokens = [prompt.tokens for prompt in prompts]
    for batch in generator.complete(tokens, *sampling, options.seed, options.batch_size, skipped):
        yield {plain[position]: answer_of(prompts[position], new) for position, new in batch.items()}
    for index, question in enumerate(questions):
        if question.images and index not in done:
            prompt = generator.encode(question.messages, question.tools, question.images)
            yield {index: answer_of(prompt, generator.continue_one(prompt, *sampling, options.seed + index))}


def answer_all(
    options: Options, generator: Generator, questions: list[Question], progress: Progress, model_number: int
) -> list[Answer]:
    keys = [f"{model_number}/{index}" for index in range(len(questions))]
    done = {index for index, key in enumerate(keys) if key in progress.results}
    if done:
        print(f"Going on: {len(done)} of {len(keys)} rows are answered")
    with tqdm(desc="Answering", total=len(keys), initial=len(done), disable=None) as bar:
        for batch in new_answers(options, generator, questions, done):
            progress.add({keys[index]: asdict(answer) for index, answer in batch.items()})
            bar.update(len(batch))
    return [Answer(**progress.results[key]) for key in keys]


def answer_file(options: Options, scratch: Path) -> None:
    rewards = [RewardFunction.find(name) for name in options.reward_funcs]
    generators = open_generators(options)
    rows = [checked(options, generators, row) for row in read_rows(options, generators[0].source.takes_images, scratch)]
    questions = [row for row in rows if isinstance(row, Question)]
    if not questions:
        raise UserError(f"--input: {options.input} has no row to answer")
    with_reference = sum(bool(question.references) for question in questions)
    for reward in rewards:
        reward.check_columns(columns_of(questions))
    if "accuracy" in options.reward_funcs and not with_reference:
        raise UserError("the accuracy reward needs an answer or a solution. Name yours with --columns NAME=answer")

    by_model: list[list[Answer]] = []
    with resuming(options.output_path, job_of(options, generators, questions), options.overwrite) as progress:
        while generators:  # Each model is let go before the next is loaded.
            by_model.append(answer_all(options, generators.pop(0), questions, progress, len(by_model)))
        for answers in by_model:
            add_scores(questions, answers, rewards, options.max_new_tokens)
        write_answers(options.output_path, rows, by_model, options.overwrite)

    print(f"Wrote {len(questions)} completions for {len(rows)} rows to {options.output}")
    print(f"{with_reference} of them have a reference")
    for name, answers in zip((options.model, options.compare_with), by_model, strict=False):
        scores = [f"{score} {mean:.4f}" for score, mean in mean_scores(answers).items()]
        cut_off = sum(not answer.has_ended for answer in answers)
        print(f"{name}: {', '.join([*scores, f'{cut_off} cut off'])}")


def main(options: Options) -> None:
    escape_unprintable()
    if options.input:
        with tempfile.TemporaryDirectory(prefix="trainyard-images-") as scratch:
            answer_file(options, Path(scratch))
        return
    speaker = Speaker(options)
    answers = []
    prompts = [options.prompt] if options.prompt else typed_lines()
    for prompt in prompts:
        answers.append(speaker.answer(prompt))
        if options.output:
            with writing(options.output_path, options.overwrite or len(answers) > 1) as draft:
                draft.write_text("\n".join(answers) + "\n", encoding="utf-8")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
