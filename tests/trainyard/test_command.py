"""Which script `trainyard` starts, and how. tests/deployment/test_packaging.py runs it from the wheel."""

import os

import pytest
from accelerate.commands.launch import launch_command_parser

from trainyard import UserError, command
from trainyard.launcher_flags import SWITCHES
from trainyard.shipped import ROOT


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Gives whether the command is launched, and its end from the script on."""

    def stop(is_launched, arguments):
        position = next(index for index, argument in enumerate(arguments) if argument.endswith(".py"))
        raise SystemExit(is_launched, arguments[position:])

    def call(line):
        with pytest.raises(SystemExit) as caught:
            command.run(line.split())
        return caught.value.args

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(os, "execv", lambda _, arguments: stop(False, arguments))
    monkeypatch.setattr(command, "supervise", lambda arguments, _: stop(True, arguments))
    for name in ("mine.py", "generate_text.py", "reward.py"):
        (tmp_path / name).touch()
    return call


def test_a_file_that_exists_is_launched_whatever_its_name(started, tmp_path):
    for name in ("mine.py", "generate_text.py"):
        assert started(f"--multi_gpu --num_processes 2 {name} --a 1") == (True, [str(tmp_path / name), "--a", "1"])
    assert started("mine.py --help") == (False, [str(tmp_path / "mine.py"), "--help"])


def test_a_shipped_script_keeps_its_way_to_start(started):
    generate_text = str(ROOT / "scripts/generate_text.py")
    assert started("generate_text") == started(generate_text) == (False, [generate_text])
    assert started("--cpu scripts/train_llm.py") == (True, [str(ROOT / "scripts/train_llm.py")])
    for script in (ROOT / "scripts").glob("[a-z]*.py"):
        is_launched, _ = started(script.stem)
        assert is_launched == (script.stem.startswith("train_") or script.stem == "doctor"), script


def test_a_flags_value_is_never_the_script(started, tmp_path):
    flags = "--reward_funcs reward.py --output_dir train_llm"
    assert started(f"--log_dir doctor mine.py {flags}") == (True, [str(tmp_path / "mine.py"), *flags.split()])
    assert started(f"--num-processes=1 train_grpo {flags}")[1][0] == str(ROOT / "scripts/train_grpo.py")
    for line in (f"--cpu train_grop {flags}", flags, "--num_processes"):
        with pytest.raises(UserError, match="name one of the scripts"):
            started(line)
    with pytest.raises(UserError, match=r"lost\.py does not exist"):
        started(f"lost.py {flags}")


def test_the_switches_are_those_of_accelerate():
    flags = {name: action for action in launch_command_parser()._actions for name in action.option_strings}
    switches = {name[:2] + name[2:].replace("-", "_") for name, action in flags.items() if action.nargs == 0}
    assert switches == SWITCHES
    assert {action.nargs for action in flags.values()} == {0, None}
