"""Uploads and trackers, against local stand-ins."""

import json
import os
from functools import partial

import pytest

from tests.hub_stand_in import TOKEN, Hub
from tests.launching import LLM, TOY, run
from tests.tiny_llms import save_model, uneven_chats, write_rows
from training.checkpoints.hub_contents import MANIFEST, Contents
from training.checkpoints.local_paths import cleaned_settings
from training.checkpoints.model_card import without_prompts

pytestmark = pytest.mark.slow


@pytest.fixture
def hub():
    with Hub() as server:
        yield server
        server.shutdown()


def point_at(url, rank):
    """The forked rank has imported the client already, so its environment comes too late."""
    from huggingface_hub import constants

    constants.ENDPOINT, constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET = url, False, True
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"


def push(hub, folder, token=TOKEN, script=TOY, **settings):
    upload = {
        "push_to_hub": True,
        "hub_model_id": "team/voice",
        "max_steps": 4,
        "save_steps": 2,
        "report_to": "tensorboard",
    }
    result = run(
        script, folder, before=partial(point_at, hub.url), environment={"HF_TOKEN": token}, **upload | settings
    )
    secret = token.strip().encode()
    stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(secret in content for content in [*stored, *hub.files.values(), result.console.encode()])
    assert not any(str(folder.parent).encode() in content for content in hub.sent)
    return result


def test_final_is_uploaded(hub, tmp_path):
    push(hub, tmp_path, ranks=2, deepspeed="zero3")
    final = {path.name: path.read_bytes() for path in (tmp_path / "final").iterdir()}
    assert hub.files == {**final, MANIFEST: hub.files[MANIFEST]}
    assert hub.commits == ["Step 4"] and hub.private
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


def test_a_public_repository_is_refused_unless_asked_for(hub, tmp_path):
    hub.private = False
    assert "team/voice is public" in push(hub, tmp_path, expect=2).status["message"]
    assert not (tmp_path / "metrics.jsonl").exists()
    push(hub, tmp_path, push_to_hub=False)
    assert "--hub_private_repo false" in push(hub, tmp_path, expect=2).status["message"] and not hub.commits
    push(hub, tmp_path, hub_private_repo=False)
    assert hub.commits == ["Step 4"]


def test_a_repository_that_is_published_midway_gets_nothing_more(hub, tmp_path):
    class PublishingCommits(list):
        def append(self, summary):
            super().append(summary)
            hub.private = False

    hub.commits = PublishingCommits()
    refused = push(hub, tmp_path, hub_strategy="checkpoint", expect=2)
    assert hub.commits == ["Step 2"] and "is public" in refused.status["message"] and (tmp_path / "final").is_dir()


def test_another_runs_model_is_replaced_only_by_name(hub, tmp_path):
    first, second = tmp_path / "a/voice", tmp_path / "b/voice"
    push(hub, first, hub_model_id=None)
    push(hub, first, hub_model_id=None, max_steps=5)
    assert "--hub_model_id team/voice" in push(hub, second, hub_model_id=None, expect=2).status["message"]
    assert not (second / "metrics.jsonl").exists()
    push(hub, second)
    assert "did not upload" in push(hub, first, hub_model_id=None, max_steps=6, expect=2).status["message"]
    assert hub.commits == ["Step 4", "Step 5", "Step 4"]


def test_a_run_knows_its_upload_from_before_the_manifest(hub, tmp_path):
    own = {"hub_model_id": None, "hub_strategy": "every_save"}
    push(hub, tmp_path / "a/voice", stop_at_step=3, **own)
    del hub.files[MANIFEST]
    push(hub, tmp_path / "b/voice", expect=2, **own)
    push(hub, tmp_path / "a/voice", **own)
    assert hub.commits == ["Step 2", "Step 4"]


def test_a_model_replaces_an_adapter_and_no_path_is_uploaded(hub, tmp_path):
    base = save_model(tmp_path / "base")
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "name_or_path")]:
        (base / name).write_text(json.dumps({**json.loads((base / name).read_text()), key: str(base)}))
    rows = write_rows(tmp_path / "rows.jsonl", uneven_chats())
    settings = {"model": base, "train_data": rows, "system": "Our secret rules.", "global_batch_size": 2}
    settings |= {"max_steps": 4, "eval_ratio": 0, "report_to": "none"}
    hub.files.update(users_files := {".gitattributes": b"*", "notes.txt": b"mine", "model.gguf": b"GGUF"})

    lora = push(hub, tmp_path / "lora", script=LLM, hub_strategy="all_checkpoints", **settings)
    assert b"secret" not in hub.files["README.md"] and b"base was a local folder" in hub.files["README.md"]
    assert str(base) in (lora.path / "final/adapter_config.json").read_text()
    download = tmp_path / "download"
    for name, content in hub.files.items():
        (download / name).parent.mkdir(exist_ok=True)
        (download / name).write_bytes(content)
    refused = run(LLM, tmp_path / "on_download", expect=2, **{**settings, "model": download})
    assert "<local>/base" in refused.console and "base_model_name_or_path" in refused.console
    resumed = run(LLM, tmp_path / "resumed", resume_from_checkpoint=download / "checkpoint-2", **settings)
    assert all(resumed.weights[name].equal(weight) for name, weight in lora.weights.items())

    commits = len(hub.commits)
    full = push(hub, tmp_path / "full", script=LLM, train_type="full", **settings)
    expected = {*(path.name for path in (full.path / "final").iterdir()), *users_files, MANIFEST}
    assert {name for name in hub.files if "/" not in name} == expected and len(hub.commits) == commits + 1


@pytest.mark.fast
def test_without_a_manifest_only_a_models_files_are_stale():
    model = {"adapter_config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json", "vocab.json"}
    others = {".gitattributes", "README.md", "model.gguf", "onnx/model.onnx", "evals/config.json", "my.safetensors"}
    with_model = Contents.of(frozenset(model | others), {})
    assert with_model.model_files() == model and with_model.name_for_card() == "README.md"
    prepared = Contents.of(frozenset(others), {})
    assert not prepared.holds_another_model("ours", False) and prepared.name_for_card() == "model_card.md"


@pytest.mark.fast
def test_settings_lose_their_paths_and_nothing_else(tmp_path):
    kept = {"labels": ["/no_folder"], "eos_token": "/tmp/x", "base": "team/voice"}
    (tmp_path / "a.json").write_text(json.dumps({**kept, "vocab_file": "/elsewhere/bob/vocab.txt"}))
    assert json.loads(cleaned_settings(tmp_path / "a.json")) == {**kept, "vocab_file": "<local>/vocab.txt"}
    (tmp_path / "a.yaml").write_text(f"llm: !new:Lm\n    pretrained: '{tmp_path}/qwen'\n")
    assert cleaned_settings(tmp_path / "a.yaml") == b"llm: !new:Lm\n    pretrained: '<local>/qwen'\n"
    card = b"# A model\n\n## Settings\n\n    seed: 1\n    system: 'Our\n\n      rules.'\n    packing: false\n"
    assert without_prompts(card) == b"# A model\n\n## Settings\n\n    seed: 1\n    packing: false\n"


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
