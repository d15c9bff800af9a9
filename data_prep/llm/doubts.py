"""Finds text that was most likely not meant to be learned. It is trained as it stands, with a warning."""

import re
from collections.abc import Iterator

from data_prep.llm.shapes import Example

_IDENTITY_PLACEHOLDER = re.compile(r"\{\{\s*(model_)?(name|author)\s*\}\}", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\{\{? ?[A-Za-z_]+ ?\}\}?")
_MISSING_VALUE = re.compile(r"nan|<NA>|\[object Object\]|#(N/A|NAME\?|VALUE!|REF!|DIV/0!|ERROR!)")
_LONGEST_LEFTOVER = 40


def find_doubts(example: Example) -> Iterator[str]:
    if example.text and not example.answers:
        return  # a document may be about anything, such as templates
    for turns in (example.messages, *example.answers):
        for turn in turns:
            text = turn["content"]
            if "{{" in text and _IDENTITY_PLACEHOLDER.search(text):
                yield (
                    "a placeholder such as {{name}} or {{author}} is trained as it stands. "
                    "--model_name and --model_author do not fill it in: replace it in the file"
                )
            if "<image>" in text and turn["role"] == "user":
                yield "the prompt has an <image> mark, but the model is shown no image"
            if len(text) > _LONGEST_LEFTOVER:
                continue
            if _PLACEHOLDER.fullmatch(text.strip()):
                yield "a whole turn is an unfilled placeholder, such as {question}"
            if _MISSING_VALUE.fullmatch(text.strip()):
                yield "a whole turn is what a program writes for a missing value, such as nan or #N/A"
