"""Sends a whole form to the server as one value.

Gradio keeps a status for each input of an event that has reached the server, and from then on looks each of them up at
every step of every event. With some hundred fields as inputs, that blocks the browser for seconds at a time.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

Values = dict[Any, Any]
"""By component."""


class Parcel:
    def __init__(self, components: Sequence[Any]) -> None:
        self._components = list(components)
        self.box = gr.Textbox(visible=False)

    def pack_on(self, event: Callable[..., Any]) -> Any:
        """Packs in the browser. What follows by `.then` takes `box` as its input."""
        return event(None, self._components, self.box, js="(...values) => JSON.stringify(values)")

    def unpack(self, packed: str) -> Values:
        return dict(zip(self._components, json.loads(packed), strict=True))
