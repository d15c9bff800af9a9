"""The control for an option, and the section of the page that it goes in."""

from typing import Any

import gradio as gr

from training.options import NEW_MODEL_GROUP
from trainyard.shipped import shipped_names
from webui.forms import Field, as_text
from webui.words import Words

MAIN = "main"
HARDWARE = "hardware"
# Even a hidden status of an output would slow all later events, as webui/parcel.py explains for inputs.
QUIET: dict[str, Any] = {"show_progress": "hidden", "show_progress_on": [], "api_visibility": "undocumented"}
_FIRST = ("Model", "New model", "Dataset", "Hyper-parameters", "RLHF", "LoRA", "Quantization")
_LAST = ("Saving and logging", "Reporting", "Advanced")
_SECTION_OF_GROUP = {
    "": "Hyper-parameters",
    "batch": "Hyper-parameters",
    "optimisation": "Hyper-parameters",
    "model and data": "Dataset",
    "text": "Dataset",
    "filters": "Dataset",
    "the model": "Model",
    NEW_MODEL_GROUP: "New model",
    "adapters": "LoRA",
    "LoRA and AdaLoRA": "LoRA",
    "rewards": "RLHF",
    "sampling": "RLHF",
    "the run": "Saving and logging",
    "reporting and upload": "Reporting",
    "layout and memory": "Advanced",
}


def section_of(field: Field) -> str:
    """A group that is not listed here is a section of its own."""
    if field.name in ("deepspeed", "precision"):
        return HARDWARE
    name = _SECTION_OF_GROUP.get(field.group, field.group.partition(" (")[0])
    return name[0].upper() + name[1:]


def section_order(section: str) -> int:
    order = (*_FIRST, None, *_LAST)
    return order.index(section if section in order else None)


def look(script: str, field: Field, default: Any, words: Words) -> dict[str, Any]:
    """What may change about a control as the form is filled in. Its value never does."""
    shown = as_text(default).replace("\n", ", ")
    info = words.help(script, field.name, field.help)
    if shown:
        info = info.partition(" (default: ")[0]  # the field shows the one that applies
    choices = shipped_names("ds_configs", ".json") if field.name == "deepspeed" else field.choices
    if choices:
        label = f"{words('default')} ({shown})" if shown else words("default")
        return {"info": info, "choices": [(label, ""), *choices]}
    hint = words("one a line") if field.is_list else ""
    return {"info": info, "placeholder": shown or hint}


def control(field: Field, prefix: str, appearance: dict[str, Any], visible: bool = True) -> gr.Textbox | gr.Dropdown:
    """Numbers are typed as text, so that any value goes and the script's own parser reads it."""
    shared = {
        "label": f"--{field.name}",
        "value": "",
        "elem_id": f"{prefix}-{field.name}",
        "min_width": 270,
        **appearance,
    }
    if "choices" in appearance:
        return gr.Dropdown(
            allow_custom_value=not field.choices,
            filterable=not field.choices,
            visible=visible,
            interactive=True,
            **shared,
        )
    lines = 2 if field.is_list or field.name in ("system", "prompt") else 1
    return gr.Textbox(lines=lines, max_lines=8 if lines > 1 else 1, visible=visible, interactive=True, **shared)
