"""scripts/doctor.py: a sound machine passes, and each planted fault is found."""

import json
import os
from pathlib import Path

import pytest
import torch

from inference.doctor import machine, speeds
from inference.doctor.report import without_private_parts
from tests import card_faults
from tests.launching import ROOT, run
from tests.on_card import run_on_card
from tests.simulated_card.card import Card
from tests.speech_files import whole_official_folder, write_tiny_whisper
from tests.tiny_llms import save_model
from training.checkpoints import checkpoint
from training.engines import zero_engine
from training.launch import startup
from trainyard import fast_paths

pytestmark = pytest.mark.slow

DOCTOR = ROOT / "scripts/doctor.py"


def checks_in(path):
    report = json.loads(path.read_text())
    assert report["ok"] == all(check["result"] != "failed" for check in report["checks"])
    assert all(bool(check["advice"]) == (check["result"] == "failed") for check in report["checks"])
    return {check["name"]: check for check in report["checks"]}


def failed(checks):
    return {name for name, check in checks.items() if check["result"] == "failed"}


def time_each_path_once(_rank):
    speeds._TIMED_STEPS = 1


def test_two_sound_cards_pass_every_check(tmp_path):
    model = save_model(tmp_path / "model", "llama", hidden_size=64)
    cards = {"card": Card(traces_backward=False), "ranks": 2, "before": time_each_path_once}
    run_on_card(DOCTOR, tmp_path / "runs", **cards, model=model, output=tmp_path / "report.json")
    checks = checks_in(tmp_path / "report.json")
    assert {check["result"] for check in checks.values()} == {"ok"}
    assert set(fast_paths.ALL) | {"versions", "cards", "compiler", "zero", "save_and_resume", "model"} < set(checks)
    assert checks["all_reduce"]["figures"]["bus_gigabytes_per_second"] > 0
    assert 0 < checks["training_step"]["figures"]["mfu"] < 1
    assert not list((tmp_path / "runs").iterdir())


@pytest.mark.cuda
def test_a_wrong_kernel_and_a_missing_compiler_are_failures(tmp_path):
    faulty = {"before": card_faults.flash_gradients_too_large, "environment": {"CC": "no-such-compiler"}}
    output = tmp_path / "report.json"
    run_on_card(DOCTOR, tmp_path, card=Card(), output=output, expect=1, may_fall_back=True, **faulty)
    assert failed(checks_in(output)) == {"flash_attention", "compiler"}


def spoil_zero_and_the_resume(_rank):
    step = zero_engine.ShardedEngine.step
    zero_engine.ShardedEngine.step = lambda engine, rate: step(engine, 2 * rate if engine.zero_stage == 2 else rate)
    shards_to_save = checkpoint.shards_to_save
    checkpoint.shards_to_save = lambda engine: {**shards_to_save(engine), "optimizer": []}


def test_a_wrong_zero_a_lost_optimizer_and_weights_that_do_not_speak_are_failures(tmp_path):
    speech = {"model": whole_official_folder(tmp_path / "model", 2), "asr_model": write_tiny_whisper(tmp_path / "ears")}
    output = tmp_path / "report.json"
    result = run(DOCTOR, tmp_path, before=spoil_zero_and_the_resume, text="Hi.", output=output, expect=1, **speech)
    checks = checks_in(output)
    assert failed(checks) == {"zero", "save_and_resume", "model"}
    assert checks["model"]["figures"]["word_error_rate"] >= 1 and result.console.count("What to do") == 3


def give_each_rank_its_own_world(rank):
    startup.__version__ = f"0.{rank}"
    machine.VISIBILITY_SECONDS = 0.5
    Path(os.environ["NODES"], str(rank)).mkdir()
    os.chdir(Path(os.environ["NODES"], str(rank)))


def test_ranks_with_other_versions_and_folders_are_named(tmp_path):
    apart = {"before": give_each_rank_its_own_world, "environment": {"NODES": str(tmp_path)}}
    run(DOCTOR, "runs", ranks=2, output=tmp_path / "report.json", expect=1, **apart)
    checks = checks_in(tmp_path / "report.json")
    assert failed(checks) == {"versions", "run_folder"}
    assert "rank 1" in checks["versions"]["detail"] and checks["all_reduce"]["result"] == "ok"


def die_in_the_first_step(_rank):
    torch.optim.AdamW.step = lambda *_: os._exit(9)


def test_a_doctor_that_dies_leaves_a_report_of_where(tmp_path):
    run(DOCTOR, tmp_path, before=die_in_the_first_step, output=tmp_path / "report.json", expect=9)
    assert failed(checks_in(tmp_path / "report.json")) == {"training_step"}


def test_a_report_names_no_secret_and_no_home(monkeypatch):
    monkeypatch.setenv("HOME", "/data/ann")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    text = "hf_made_up in /data/ann/model, /home/bo/base and /data/annex, via https://ann:word@proxy.example/x"
    assert without_private_parts(text) == "$HF_TOKEN in ~/model, ~/base and /data/annex, via https://proxy.example/x"
