"""The installed package, in a new environment that borrows only third-party packages from this one."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile

import pytest
import soundfile
from packaging.requirements import Requirement

from tests.launching import ROOT, TIMEOUT, RunFolder, assert_layout

pytestmark = pytest.mark.slow

PACKAGES = (
    "trainyard",
    "data_prep",
    "ds_configs",
    "exporting",
    "inference",
    "llm_training",
    "modeling",
    "recipes",
    "scripts",
    "slurm",
    "training",
    "webui",
)

PROGRAM_WITH_THE_API = """
import sys
from pathlib import Path

import training.step
import trainyard

stored = Path(sys.argv[1])
assert "site-packages" in trainyard.__file__ and "torch" not in sys.modules
assert len(trainyard.load("outputs/train_cosyvoice/checkpoint-3")("Hi.").samples)
assert isinstance(trainyard.load("outputs/train_llm/checkpoint-1")("Hi.", max_new_tokens=2), str)
assert isinstance(trainyard.load(stored / "ernie_sat/final"), trainyard.SpeechEditor)
assert trainyard.load(stored / "graphdoc/final")(min(stored.glob("graphdoc/data/*/*.png")))["regions"]
assert "segments" in trainyard.load(stored / "linenet/final")(min(stored.glob("linenet/data/images/*")))
assert "deepspeed" not in sys.modules and "modeling" not in sys.modules
assert training.step.MINE
try:
    import training.reference
except ModuleNotFoundError:
    print("ok")
"""


def call(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.system
def test_the_command_works_from_a_git_url_in_a_folder_with_clashing_names(tmp_path):
    source = tmp_path / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        call("git", *arguments, cwd=source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    call(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, f"git+{source.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == {
        "trainyard"
    }
    shutil.rmtree(source)

    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    call(*pip, "--python", environment / "bin/python", "install", *offline, wheel)
    # A path in a .pth file brings its packages, but not the editable checkout that is installed there.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    home = tmp_path / "my project"
    for name in ("scripts", "training", "modeling"):
        (home / name).mkdir(parents=True)
        (home / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    command, settings = environment / "bin/trainyard", {"cwd": home, "env": {**os.environ, "PYTHONPATH": "."}}
    assert str(environment) in call(command, "--help", **settings)
    arguments = ["--config", "cosyvoice/small", "--deepspeed", "zero2", "--max_steps", "3"]
    call(command, "--num_processes", "2", "train_cosyvoice", *arguments, **settings)
    folder = RunFolder(home / "outputs/train_cosyvoice")
    assert_layout(folder, 2, 2)
    call(command, "synthesize_cosyvoice", "--model", folder.path / "final", "--text", "Hi.", **settings)
    assert soundfile.info(home / "speech.wav").duration > 0

    # The user's own scripts: a copy that imports its neighbour, and the examples as they were first released.
    (home / "my_loss.py").write_text("print('my own loss')")
    (home / "train_llm.py").write_text(
        (ROOT / "scripts/train_llm.py").read_text().replace("\nif __name__", "\nimport my_loss\nif __name__")
    )
    assert "my own loss" in call(command, "--num_processes", "1", "train_llm.py", "--max_steps", "1", **settings)
    shutil.copytree(ROOT / "tests/stored/examples", home, dirs_exist_ok=True)
    for name in ("train_classifier", "train_gan"):
        call(command, f"{name}.py", "--max_steps", "1", "--report_to", "none", **settings)
    for name in ("train_llm", "train_classifier", "train_gan"):
        assert RunFolder(home / "outputs" / name).status["state"] == "finished"

    (home / "training/__init__.py").write_text("")
    (home / "training/step.py").write_text("MINE = True")
    (home / "program.py").write_text(PROGRAM_WITH_THE_API)
    assert call(environment / "bin/python", "program.py", ROOT / "tests/stored/format-1", **settings).endswith("ok\n")


def test_the_image_installs_every_extra():
    install = re.search(r"pip install .*-r pinned\.txt.*", (ROOT / "Dockerfile").read_text())[0]
    files = [name.replace("pinned", "requirements") for name in re.findall(r"-r (\S+)", install)]
    assert all(f"!{name}\n" in (ROOT / ".dockerignore").read_text() for name in files)
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", "".join((ROOT / name).read_text() for name in files)))
    pins["onnxruntime"] = pins["onnxruntime-gpu"]  # the same module, which also runs on CPUs
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for requirement in (Requirement(text) for extra in extras.values() for text in extra):
        assert requirement.specifier.contains(pins[requirement.name]), requirement
