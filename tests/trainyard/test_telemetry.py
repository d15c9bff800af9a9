"""What the libraries would report is off, whichever of them and Trainyard is imported first."""

import ast
import os
import subprocess
import sys

import pytest

from tests import hub_stand_in
from tests.launching import ROOT, TIMEOUT
from trainyard.telemetry import OFF

pytestmark = pytest.mark.slow

DOWNLOAD = """
import {first}, {second}
from modeling.model_source import find_model
find_model("team/model", ["*.json"])
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It notes each request's path and User-Agent."""
    answer = hub_stand_in._ModelHandler.do_GET

    def note_and_answer(handler):
        handler.server.heard.append(f"{handler.path} {handler.headers['User-Agent']}")
        answer(handler)

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(hub_stand_in._ModelHandler, method, note_and_answer)
    hub = hub_stand_in.ModelHub()
    hub.heard = []
    (tmp_path / "config.json").write_text("{}")
    hub.publish("team/model", tmp_path)
    yield hub
    hub.shutdown()


@pytest.mark.parametrize(
    ("first", "second", "chosen", "is_reported"),
    [
        ("trainyard", "huggingface_hub.constants", {}, False),
        ("huggingface_hub.constants", "trainyard", {}, False),
        ("huggingface_hub.constants", "trainyard", {"HF_HUB_DISABLE_TELEMETRY": "0"}, True),
    ],
)
def test_no_request_tells_of_the_machine_unless_the_user_has_chosen(first, second, chosen, is_reported, hub, tmp_path):
    cleared = {*OFF, "HF_HUB_OFFLINE", "DISABLE_TELEMETRY", "DO_NOT_TRACK"}
    environment = {name: value for name, value in os.environ.items() if name not in cleared}
    environment.update(HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "home"), **chosen)
    program = DOWNLOAD.format(first=first, second=second)
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, check=True, timeout=TIMEOUT)
    assert any("config.json" in request for request in hub.heard)
    assert any("torch/" in request or "agent" in request for request in hub.heard) == is_reported, hub.heard


def test_every_script_imports_trainyard_before_any_library():
    """ONNX Runtime reports as it starts, so switching it off afterwards would be too late."""
    for script in (ROOT / "scripts").glob("[!_]*.py"):
        statements = ast.parse(script.read_text(encoding="utf-8")).body
        imports = [statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
        imported = [getattr(statement, "module", statement.names[0].name) for statement in imports]
        libraries = [name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names]
        assert libraries[0] == "trainyard.quick_imports", script
