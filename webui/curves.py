"""The plots of the Runs tab. Each shows one metric, in training and in evaluation, for all the chosen runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import gradio as gr
import numpy as np
import pandas as pd

from webui.words import Words

PLOTS = 6
_PLOTS_IN_A_ROW = 3
_EVALUATION = "eval_"
_BOOKKEEPING = ("learning_rate", "grad_norm", "tokens_per_second", "samples_per_second", "mfu", "peak_memory_mb")
_LAST = ("data_wait", "epoch")
ByRun = Mapping[str, Mapping[str, np.ndarray]]
"""For each run and metric, [points, 2] of steps and values."""


def metric_names(by_run: ByRun) -> list[str]:
    """The loss is first, then whatever else was evaluated, and the run's own bookkeeping is last."""
    logged = dict.fromkeys(name for series in by_run.values() for name in series)
    names = dict.fromkeys(name.removeprefix(_EVALUATION) for name in logged)

    def place(name: str) -> tuple[bool, ...]:
        return name != "loss", name in _LAST, name in _BOOKKEEPING, _EVALUATION + name not in logged

    return sorted(names, key=place)


def table_of(metric: str, by_run: ByRun, words: Words) -> pd.DataFrame:
    rows = []
    for run, series in by_run.items():
        for name, phase in ((metric, words("training")), (_EVALUATION + metric, words("evaluation"))):
            curve = f"{run}: {phase}" if len(by_run) > 1 else phase
            rows += [(round(step), float(f"{value:.5g}"), curve) for step, value in series.get(name, ())]
    return pd.DataFrame(rows, columns=["step", "value", "curve"])


class Curves:
    def __init__(self, words: Words) -> None:
        self._words = words
        self.plots: list[gr.LinePlot] = []
        with gr.Column(elem_id="curves"):
            self.metrics = gr.Dropdown(
                [],
                label=words("Curves"),
                info=words("Up to six metrics. Without a choice, the main ones are shown"),
                multiselect=True,
                max_choices=PLOTS,
                allow_custom_value=True,
                interactive=True,
                elem_id="metrics",
            )
            for _ in range(PLOTS // _PLOTS_IN_A_ROW):
                with gr.Row():
                    self.plots += [self._new_plot() for _ in range(_PLOTS_IN_A_ROW)]

    def _new_plot(self) -> gr.LinePlot:
        axes: dict[str, Any] = {"x": "step", "y": "value", "color": "curve", "x_title": self._words("step")}
        return gr.LinePlot(**axes, color_title="", tooltip="all", height=260, min_width=320, visible=False)

    def updates(self, by_run: ByRun, chosen: Sequence[str] | None) -> dict[Any, dict[str, Any]]:
        names = metric_names(by_run)
        shown = [name for name in chosen or () if name in names] or names
        updates: dict[Any, dict[str, Any]] = {self.metrics: {"choices": names, "visible": bool(names)}}
        updates.update({plot: {"visible": False} for plot in self.plots})
        colours = {self._words("training"): "#2563eb", self._words("evaluation"): "#ea580c"}
        for plot, name in zip(self.plots, shown, strict=False):
            table = table_of(name, by_run, self._words)
            low = table["value"].min()
            high = table["value"].max()
            margin = (high - low) / 20 or abs(high) / 20 or 1
            limits = [float(low - margin), float(high + margin)]  # The component would start every axis at 0.
            updates[plot] = {"value": table, "y_title": name, "y_lim": limits, "visible": True}
            # One run's curves have the same colours in every plot. Those of several runs get the component's.
            updates[plot]["color_map"] = colours if len(by_run) == 1 else None
        return updates
