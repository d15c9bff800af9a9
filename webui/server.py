"""Serves the page, in English at / and in Chinese at /zh/."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import gradio as gr
import psutil
import uvicorn
from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from trainyard.errors import UserError
from webui.forms import Kind, Tools
from webui.guard import Guard, is_loopback
from webui.launch import PASSWORD
from webui.runs import Runs
from webui.runs_tab import RunsTab
from webui.tools import RecordingsTab
from webui.training_tab import TrainingTab
from webui.words import Words

_LARGEST_UPLOAD = "200mb"
_SHORTEST_PASSWORD = 8


def build_page(kinds: Sequence[Kind], runs: Runs, words: Words, tools: Tools | None = None) -> gr.Blocks:
    other = '<a href="/">English</a>' if words.is_chinese else '<a href="/zh/">中文</a>'
    with gr.Blocks(analytics_enabled=False, title="Trainyard", delete_cache=(3600, 86400)) as page:
        gr.HTML(f"<header><h1>Trainyard</h1>{other}</header>", padding=False)
        with gr.Tabs() as tabs:
            training_tabs = [TrainingTab(kind, runs, words) for kind in kinds]
            if tools:
                RecordingsTab(tools.recordings, words)
            runs_tab = RunsTab(kinds, runs, words, tools.export if tools else None)
        runs_tab.remember_choice(page)
        for tab in training_tabs:
            tab.connect(page, tabs, runs_tab.chosen)
    return page.queue(default_concurrency_limit=8)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host") from None


def serve(
    kinds: Sequence[Kind],
    runs_dir: Path,
    host: str,
    port: int,
    user: str,
    allowed_hosts: Sequence[str],
    tools: Tools | None = None,
) -> None:
    password, hosts = os.environ.get(PASSWORD, ""), {*allowed_hosts, host}
    if (allowed_hosts or not is_loopback(host) or password) and len(password) < _SHORTEST_PASSWORD:
        raise UserError(
            f"a page that others can reach needs a login: set {PASSWORD}, to {_SHORTEST_PASSWORD} characters or more"
        )
    if not is_loopback(host):
        own = (
            entry for entries in psutil.net_if_addrs().values() for entry in entries if entry.family != psutil.AF_LINK
        )
        hosts |= {socket.gethostname(), *(entry.address for entry in own)}
    listener, runs, app = _listen(host, port), Runs(runs_dir), FastAPI(openapi_url=None)
    app.add_api_route("/zh", lambda: RedirectResponse("/zh/"))
    for path, language in (("/zh", "zh"), ("/", "en")):
        gr.mount_gradio_app(
            app,
            build_page(kinds, runs, Words(language), tools),
            path,
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css_paths=Path(__file__).with_name("page.css"),
            footer_links=[],
            run_history=False,
            ssr_mode=False,
            enable_monitoring=False,
            mcp_server=False,
            max_file_size=_LARGEST_UPLOAD,
        )
    guarded = Guard(
        app, {name.lower() for name in hosts} - {"0.0.0.0", "::"}, f"{user}:{password}" if password else None
    )
    shown = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    print(f"Trainyard is at http://{shown}:{listener.getsockname()[1]}/ with the runs in {runs.root}", flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="warning", timeout_graceful_shutdown=1)).run([listener])
