"""Makes up ids for tool calls, for the chat templates that need them."""

import hashlib
import json

from data_prep.llm.chat.traits import CALL_ID_LENGTH, Message


def with_call_ids(messages: list[Message], only_standard_length: bool) -> list[Message]:
    """Ids that will do are kept. A result without one answers the earliest call of its turn that is still open."""
    completed = []
    open_calls: list[tuple[str | None, str]] = []  # the id that the row gave, and the one that is used
    for turn, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = []
            open_calls = []
            for position, call in enumerate(message["tool_calls"]):
                given = call.get("id")
                will_do = given and (len(str(given)) == CALL_ID_LENGTH or not only_standard_length)
                calls.append({**call, "id": given if will_do else _made_up_id([turn, position, call])})
                open_calls.append((given, calls[-1]["id"]))
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and open_calls:
            named = [pair for pair in open_calls if pair[0] and str(pair[0]) == message.get("tool_call_id")]
            answered = (named or open_calls)[0]
            open_calls.remove(answered)
            message = {**message, "tool_call_id": answered[1]}
        completed.append(message)
    return completed


def _made_up_id(content: object) -> str:
    """The same at every preparation, but different from call to call, so that a model learns no constant."""
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:CALL_ID_LENGTH]
