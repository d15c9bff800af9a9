"""The lowest versions that pyproject.toml allows."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.deployment.pins import pins
from tests.launching import ROOT

pytestmark = pytest.mark.slow

FLOORS = Path(sys.prefix, "floors")
NOT_IN_CI = {"torch", "torchvision", "onnxruntime-gpu", "liger-kernel"}  # gigabytes, or only for a GPU


@pytest.mark.fast
def test_every_floor_is_a_version_that_the_tests_run_with():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [text for extra in project["optional-dependencies"].values() for text in extra]
    lowest = pins("requirements.txt", "requirements-dev.txt") | pins("requirements-floors.txt")
    for requirement in map(Requirement, [*project["dependencies"], *extras]):
        (floor,) = (Version(part.version) for part in requirement.specifier if part.operator == ">=")
        name = canonicalize_name(requirement.name)
        assert name in NOT_IN_CI or floor == Version(lowest[name]), requirement


@pytest.mark.system
def test_the_floors_work():
    if not FLOORS.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs requirements-floors.txt, which `make test` adds")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(FLOORS), str(ROOT)])}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # the floors come uncompiled, and each fork would compile them
    checks = Path(__file__).with_name("at_floors.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", checks]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
