"""Answers a prompt with a trained language model, or chats if there is none.

python scripts/generate_text.py --model outputs/train_llm/final --prompt "When does the red train leave?"
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import TextStreamer

from modeling.llm.export import end_token_ids
from modeling.llm.generation import continue_tokens
from modeling.llm.source import ModelSource
from modeling.llm.template import ChatTemplate, Message, UnfitConversation, read_system
from training.command_line import option, run_command
from training.logs import escape_unprintable
from training.world import supports, uses_gpu
from trainyard.errors import UserError
from trainyard.outputs import check_free, writing
from trainyard.text_files import is_unicode


@dataclass
class Options:
    model: str = option("", "A final/ folder (a model or an adapter), or a hub id", is_path=True)
    prompt: str | None = option(None, "Without it, each line of standard input is a turn of one chat")
    system: str | None = option(None, "System prompt, or a .txt file (default: the one of the training)")
    template: str | None = option(None, "plain, chatml or a Jinja file (default: the model's)", is_path=True)
    chat: bool | None = option(None, "false continues the prompt as plain text (default: chat if there is a template)")
    output: str | None = option(None, "Also write the answer to this text file")
    overwrite: bool = option(False, "Replace the output if it exists")
    max_new_tokens: int = option(512, "Most tokens in an answer", at_least=1)
    temperature: float = option(0.0, "0 takes the likeliest token each time", at_least=0)
    top_p: float = option(1.0, "Share of the probability to draw from", at_least=1e-6, at_most=1)
    seed: int = option(0, "Another seed gives another sample", at_least=0, at_most=2**32 - 1)
    trust_remote_code: bool = option(False, "Run the Python code that comes with --model")

    def __post_init__(self) -> None:
        if not self.model:
            raise UserError("--model is needed")
        if self.prompt is not None and not self.prompt.strip():
            raise UserError("--prompt is empty")
        if self.chat is False and (self.system or self.template):
            raise UserError("--system and --template do nothing with --chat false")
        if self.output:
            check_free(Path(self.output).expanduser(), self.overwrite)


class Speaker:
    def __init__(self, options: Options) -> None:
        source = ModelSource.open(options.model, options.trust_remote_code)
        if source.holds_reward_head:
            raise UserError("--model is a reward model, which writes no text")
        self._options = options
        self._tokenizer = source.tokenizer
        has_template = source.tokenizer.chat_template or options.template or options.system
        is_chat = has_template if options.chat is None else options.chat
        self._template = None
        if is_chat:
            self._template = ChatTemplate(source.tokenizer, options.template, read_system(options.system))
        device = torch.device("cuda" if uses_gpu() else "cpu")
        dtype = torch.bfloat16 if uses_gpu() and supports("bf16") else torch.float32
        self._model = source.with_adapter(source.load_base(dtype, device)).eval()
        self._end_tokens = end_token_ids(self._model.generation_config, source.tokenizer, self._template)
        self._messages: list[Message] = []

    def answer(self, prompt: str) -> str:
        """Prints the answer as it comes, and returns it."""
        options = self._options
        tokenizer = self._tokenizer
        if not is_unicode(prompt):
            raise UserError("the prompt is not UTF-8 text")
        self._messages.append({"role": "user", "content": prompt})
        try:
            text = self._template.render(self._messages, as_prompt=True) if self._template else prompt
        except UnfitConversation as error:
            raise UserError(str(error)) from None
        tokens = tokenizer.encode(text, add_special_tokens=not self._template)
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        sampling = (options.max_new_tokens, options.temperature, options.top_p)
        new = continue_tokens(self._model, tokens, self._end_tokens, *sampling, streamer)
        if new[-1] in self._end_tokens:
            new = new[:-1]
        else:
            print(f"(cut off after {len(new)} tokens)", file=sys.stderr)
        answer = tokenizer.decode(new, skip_special_tokens=True)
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


def main(options: Options) -> None:
    escape_unprintable()
    speaker = Speaker(options)
    answers = []
    torch.manual_seed(options.seed)
    prompts = [options.prompt] if options.prompt else typed_lines()
    for prompt in prompts:
        answers.append(speaker.answer(prompt))
        if options.output:
            with writing(Path(options.output).expanduser()) as draft:
                draft.write_text("\n".join(answers) + "\n", encoding="utf-8")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
