"""Finds out how a chat template behaves, by rendering a few small conversations with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Render = Callable[..., str | None]
"""Takes the arguments of `ChatTemplate.render`, and gives None where the template refuses the conversation."""

QUESTION = {"role": "user", "content": "probeQuestion"}
ANSWER = {"role": "assistant", "content": "probeAnswer"}
SECOND_CALL = "a turn's second tool call"
REASONING = "`reasoning_content`"
REASONING_BESIDE_CALL = "`reasoning_content` beside a tool call"
CALL_ID_LENGTH = 9  # Mistral's templates take no other
_SYSTEM = {"role": "system", "content": "probeSystem"}
_THOUGHT = {"reasoning_content": "probeThought"}
_TOOL = {"name": "probeTool", "description": "-", "parameters": {"type": "object", "properties": {}}}
_IDS = ("a1b2c3d4e", "f5g6h7i8j")


@dataclass
class TemplateTraits:
    dropped: set[str] = field(default_factory=set)
    """The parts of a conversation that the template skips without a word, as an error message names them."""
    takes_reasoning_inline: bool = False
    """It ignores `reasoning_content`, but knows `<think>` in an answer's text."""
    keeps_prefill: bool = False
    """Whether answers are trained after all that a prompt adds to their header, such as an opened thought."""
    closed_prefill: str = ""
    """What a prompt adds there and a finished answer lacks, unless it opens a thought."""
    forgets_system: bool = False
    """It shows the system prompt only while the conversation ends in a question."""
    reads_call_ids: bool = False
    limits_call_ids: bool = False
    """It refuses ids of another length than `CALL_ID_LENGTH`."""
    call_end_token: str | None = None
    """The special token that announces a tool's result, where the template closes no turn itself."""


def find_first_version_traits(render: Render) -> TemplateTraits:
    """All that the first release knew of a template. The runs that it began go on with no more."""
    calling = _calling(_IDS[:1])
    probes: dict[str, tuple[list[Any], list[Any] | None, str]] = {
        "`system`": ([_SYSTEM, QUESTION], None, "probeSystem"),
        "`tools`": ([QUESTION], [{"type": "function", "function": _TOOL}], "probeTool"),
        "`tool_calls`": (calling[:2], None, "probeCall"),
        "`tool`": (calling, None, "probeResult"),
        REASONING: ([QUESTION, {**ANSWER, **_THOUGHT}], None, "probeThought"),
    }
    dropped = {part for part, (messages, tools, sign) in probes.items() if _lacks(render(messages, tools), sign)}
    return TemplateTraits(dropped | {REASONING_BESIDE_CALL} if REASONING in dropped else dropped)


def find_traits(render: Render, source: str, markers: Sequence[str]) -> TemplateTraits:
    """`markers` are the tokenizer's special tokens."""
    dropped = find_first_version_traits(render).dropped - {REASONING_BESIDE_CALL}
    _, call, _ = _calling(_IDS[:1])
    if _lacks(render([QUESTION, {**call, **_THOUGHT}]), "probeThought"):
        dropped.add(REASONING_BESIDE_CALL)
    if "`tool_calls`" not in dropped and _lacks(render(_calling(_IDS)[:2]), "probeCall1"):
        dropped.add(SECOND_CALL)
    prompt = render([QUESTION], None, True) or ""
    forbids_thought = prompt.rstrip().endswith("</think>")
    takes_reasoning_inline = REASONING in dropped and "think>" in source and not forbids_thought
    if takes_reasoning_inline:
        dropped -= {REASONING, REASONING_BESIDE_CALL}
    return TemplateTraits(
        dropped=dropped,
        takes_reasoning_inline=takes_reasoning_inline,
        keeps_prefill=True,
        closed_prefill=_closed_prefill(render),
        forgets_system="`system`" not in dropped and _lacks(render([_SYSTEM, QUESTION, ANSWER]), "probeSystem"),
        reads_call_ids=render(_calling(_IDS)) != render(_calling([None, None])),
        limits_call_ids=render(_calling(_IDS[:1])) is not None and render(_calling(["call_1"])) is None,
        call_end_token=_call_end_token(render, markers),
    )


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _lacks(text: str | None, sign: str) -> bool:
    """False if the template refuses: a row with that part then gets the template's own complaint."""
    return text is not None and sign not in text


def _calling(ids: Sequence[str | None]) -> list[Message]:
    """A question, a turn with a call for each id, and their results."""
    calls: list[dict[str, Any]] = []
    results: list[Message] = []
    for index, identity in enumerate(ids):
        name = f"probeCall{index}"
        calls.append({"type": "function", "function": {"name": name, "arguments": {}}})
        results.append({"role": "tool", "content": "probeResult", "name": name})
        if identity:
            calls[-1]["id"] = results[-1]["tool_call_id"] = identity
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _closed_prefill(render: Render) -> str:
    header = (render([QUESTION], None, True) or "").rpartition(QUESTION["content"])[2]
    answered = (render([QUESTION, ANSWER]) or "").rpartition(QUESTION["content"])[2]
    answer_header = answered.partition(ANSWER["content"])[0]
    if opens_thought(header) or not header.startswith(answer_header):
        return ""
    prefill = header.removeprefix(answer_header)
    return prefill if prefill.strip() else ""


def _call_end_token(render: Render, markers: Sequence[str]) -> str | None:
    """Not one that opens a user's turn too: the model's generation settings would hardly stop at that."""
    if not (render([QUESTION, ANSWER]) or "").endswith(ANSWER["content"]):
        return None
    with_result = _calling(_IDS[:1])
    after_call = (render(with_result) or "").removeprefix(render(with_result[:-1]) or "")
    next_question = (render([QUESTION, ANSWER, QUESTION]) or "").rpartition(ANSWER["content"])[2]
    return next((token for token in markers if after_call.startswith(token) and token not in next_question), None)
