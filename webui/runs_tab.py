"""The list of runs, and the chosen one's curves, log, pictures and buttons."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import gradio as gr

from trainyard import run_folder
from trainyard.errors import UserError
from webui import views
from webui.controls import QUIET, control, look
from webui.errands import new_errand
from webui.forms import Kind
from webui.launch import CPU, gpu_names, read_variables
from webui.progress import progress_of
from webui.runs import LIVE, Run, Runs
from webui.words import Words

_SECONDS_BETWEEN_LOOKS = 2
_CLICK_ON_A_ROW = """element.addEventListener('click', (event) => {
    const row = event.target.closest('tr[data-run]');
    event.preventDefault();
    if (row) trigger('click', {run: row.dataset.run});
});"""


class RunsTab:
    def __init__(self, kinds: Sequence[Kind], runs: Runs, words: Words) -> None:
        self._kinds, self._runs, self._words = kinds, runs, words
        with gr.Tab(words("Runs"), id="runs", elem_id="runs") as tab:
            self._list = gr.HTML(max_height=260, js_on_load=_CLICK_ON_A_ROW, elem_id="run-list", padding=False)
            with gr.Row():
                picking: dict[str, Any] = {"choices": [], "allow_custom_value": True, "interactive": True}
                self.chosen = gr.Dropdown(label=words("Run"), value=None, elem_id="run", **picking)
                self._compared = gr.Dropdown(
                    label=words("Compare with"),
                    multiselect=True,
                    max_choices=views.MOST_COMPARED,
                    elem_id="compared",
                    **picking,
                )
            self._summary = gr.HTML(elem_id="run-summary", padding=False)
            with gr.Row(equal_height=True):
                self._stop = gr.Button(words("Stop"), variant="stop", interactive=False, elem_id="stop")
                self._resume = gr.Button(words("Resume"), variant="primary", interactive=False, elem_id="resume")
                self._secrets = gr.Textbox(
                    type="password",
                    container=False,
                    placeholder=words("Secrets for resuming: NAME=value"),
                    elem_id="secrets",
                    visible=False,
                )
            self._answer = gr.HTML(elem_id="run-answer", padding=False)
            self._trials = [self._build_trial(kind) for kind in kinds]
            self._log, self._curves, self._media = (
                gr.HTML(elem_id=name, padding=False) for name in ("log", "curves", "media")
            )

        self._shown = gr.State({})
        outputs: list[Any] = [
            self._list,
            self.chosen,
            self._compared,
            self._summary,
            self._stop,
            self._resume,
            self._secrets,
        ]
        outputs += [self._curves, self._media, self._log, *self._trials, self._shown]
        triggers = [gr.Timer(_SECONDS_BETWEEN_LOOKS).tick, tab.select, self.chosen.change, self._compared.change]
        gr.on(
            triggers,
            self._refresh,
            [self.chosen, self._compared, self._shown],
            outputs,
            trigger_mode="always_last",
            **QUIET,
        )
        self._list.click(_clicked_run, None, self.chosen, **QUIET)
        self.chosen.change(lambda: "", None, self._answer, **QUIET)
        self._stop.click(self._stop_run, self.chosen, self._answer, **QUIET)
        self._resume.click(self._resume_run, [self.chosen, self._secrets], self._answer, **QUIET)

    def _build_trial(self, kind: Kind) -> gr.Accordion:
        words, form, prefix = self._words, kind.trial, f"try-{kind.name}"
        with gr.Accordion(words("Try it"), open=False, visible=False) as section:
            with gr.Row():
                controls = {
                    name: control(
                        form.fields[name], prefix, look(form.script, form.fields[name], form.defaults({})[name], words)
                    )
                    for name in kind.trial_options
                }
            with gr.Row():
                if "input" in controls:
                    upload = gr.UploadButton(words("Upload an input"), elem_id=f"{prefix}-upload")
                    upload.upload(str, upload, controls["input"], **QUIET)
                button = gr.Button(words("Try it"), variant="primary", elem_id=prefix)
            result = gr.HTML(elem_id=f"{prefix}-result", padding=False)
        button.click(partial(self._try, kind), [self.chosen, *controls.values()], result, concurrency_limit=1, **QUIET)
        self.chosen.change(lambda: "", None, result, **QUIET)
        return section

    def _refresh(self, name: str | None, compared: list[str] | None, shown: dict[int, int]) -> dict[Any, Any]:
        """Sends only what has changed, which also leaves a selection or a playing sound alone."""
        runs = {run.name: run for run in self._runs.all()}
        updates: dict[Any, dict[str, Any]] = {
            self._list: {"value": views.run_list([*runs.values()], self._words)},
            self.chosen: {"choices": [*runs]},
            self._compared: {"choices": [*runs]},
            **self._details(runs.get(name or ""), [runs[other] for other in compared or [] if other in runs]),
        }
        digests = {index: hash(repr(update)) for index, update in enumerate(updates.values())}
        changed = {
            component: gr.update(**update)
            for index, (component, update) in enumerate(updates.items())
            if shown.get(index) != digests[index]
        }
        return {**changed, self._shown: digests}

    def _details(self, run: Run | None, others: list[Run]) -> dict[Any, dict[str, Any]]:
        step, media = progress_of(run.folder).media() if run else (0, {})
        drawn = [*([run] if run else []), *others[: views.MOST_COMPARED]]
        can_resume = bool(run and run.state in ("stopped", "failed"))
        has_model = bool(run and (run.folder / run_folder.FINAL).is_dir())
        return {
            self._summary: {"value": views.run_summary(run, self._words) if run else ""},
            self._stop: {"interactive": bool(run and run.state in LIVE and run.state != "stopping")},
            self._resume: {"interactive": can_resume},
            self._secrets: {"visible": bool(run and can_resume and run.secret_names)},
            self._curves: {"value": views.curves({each.name: progress_of(each.folder).curves() for each in drawn})},
            self._media: {
                "value": views.media({f"{name}, {self._words('step')} {step}": item for name, item in media.items()})
            },
            self._log: {"value": views.console(run.log()) if run else ""},
            **{
                section: {"visible": bool(run and has_model and run.script in (form.script for form in kind.forms))}
                for kind, section in zip(self._kinds, self._trials, strict=True)
            },
        }

    def _stop_run(self, name: str | None) -> str:
        try:
            self._runs.named(name).stop()
        except (UserError, OSError) as error:
            return views.notice(error, "failed")
        return ""

    def _resume_run(self, name: str | None, typed_secrets: str | None) -> str:
        try:
            run, (_, secrets) = self._runs.named(name), read_variables("", typed_secrets or "")
            if not any(run.script == form.script for kind in self._kinds for form in kind.forms):
                raise UserError(f"{run.script} is not one of Trainyard's scripts. Resume it from a terminal")
            if missing := [name for name in run.secret_names if name not in secrets and name not in os.environ]:
                raise UserError(f"{self._words('Secrets are not stored. Type these again:')} {', '.join(missing)}")
            self._runs.start(run.resuming(gpu_names() or [CPU]), run.folder, secrets)
        except UserError as error:
            return views.notice(error, "failed")
        return ""

    def _try(self, kind: Kind, name: str | None, *texts: str | None) -> Iterator[str]:
        try:
            run = self._runs.named(name)
        except UserError as error:
            yield views.notice(error, "failed")
            return
        with new_errand() as errand:
            flags = [
                "--model",
                str(run.folder / run_folder.FINAL),
                *kind.trial.flags(dict(zip(kind.trial_options, texts, strict=True))),
            ]
            flags += ["--output", str(errand.folder / kind.trial_output)] if kind.trial_output else []
            for _ in errand.run(kind.trial.script, flags, run.launch.variables if run.launch else {}, {}):
                yield views.notice(self._words("Working…"))
            output = errand.output
            yield views.results(errand.folder) + (
                views.notice(output, "failed") if errand.exit_status else views.console(output)
            )


def _clicked_run(event: gr.EventData) -> str:
    return event.run
