"""Uploads and trackers, against local stand-ins."""

import os
from functools import partial

import pytest

from tests.hub_stand_in import TOKEN, Hub
from tests.launching import TOY, run


@pytest.fixture
def hub():
    with Hub() as server:
        yield server
        server.shutdown()


def point_at(url, rank):
    """The forked rank has imported the client already, so its environment comes too late."""
    from huggingface_hub import constants

    constants.ENDPOINT, constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET = url, False, True


def push(hub, folder, token=TOKEN, **settings):
    upload = {
        "push_to_hub": True,
        "hub_model_id": "team/voice",
        "max_steps": 4,
        "save_steps": 2,
        "report_to": "tensorboard",
    }
    result = run(TOY, folder, before=partial(point_at, hub.url), environment={"HF_TOKEN": token}, **upload, **settings)
    secret = token.strip().encode()
    stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(secret in content for content in [*stored, *hub.files.values(), result.console.encode()])
    return result


def test_final_is_uploaded(hub, tmp_path):
    push(hub, tmp_path, ranks=2, deepspeed="zero3")
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "final").iterdir()}
    assert hub.commits == ["Step 4"] and "private" in (
        hub.created[0].get("visibility"),
        hub.created[0].get("private") and "private",
    )
    push(hub, tmp_path)
    assert hub.commits == ["Step 4"]


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [("every_save", set()), ("checkpoint", {"last-checkpoint"}), ("all_checkpoints", {"checkpoint-2", "checkpoint-4"})],
)
def test_strategies_upload_along_the_way(strategy, folders, hub, tmp_path):
    push(hub, tmp_path, hub_strategy=strategy)
    assert set(hub.commits) == {"Step 2", "Step 4"}
    assert {path.partition("/")[0] for path in hub.files if "/" in path} == folders


@pytest.mark.parametrize("token", ["hf_wrongSecret9876543210", "hf_badSecret\u00e9"])
def test_a_bad_login_shows_before_training(token, hub, tmp_path):
    assert "HF_TOKEN" in push(hub, tmp_path, token=token, expect=2).status["message"]
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_failing_hub_costs_no_training(hub, tmp_path):
    hub.refuses_commits = True
    failed = push(hub, tmp_path, hub_strategy="every_save", expect=1)
    assert "could not upload step 4" in failed.status["message"] and (tmp_path / "final").is_dir()
    hub.refuses_commits = False
    assert push(hub, tmp_path).records == failed.records and "model.safetensors" in hub.files


def test_a_trackers_run_continues_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlflow").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    run(TOY, tmp_path / "run", report_to="mlflow", max_steps=4, stop_at_step=2)
    result = run(TOY, tmp_path / "run", report_to="mlflow", max_steps=4, ranks=2)

    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (tracked,) = client.search_runs([client.get_experiment_by_name("trainyard").experiment_id])
    assert {
        point.step: point.value for point in client.get_metric_history(tracked.info.run_id, "loss")
    } == result.series("loss")
