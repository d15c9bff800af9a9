"""Data sets on the hub: what is downloaded, and what works without a network."""

import json
import re
from functools import partial

import pytest

from tests import hub_stand_in
from tests.hub_stand_in import use_hub
from tests.launching import LLM, run
from tests.tiny_llms import chat

pytestmark = pytest.mark.slow

SPLITS = ("train", "validation", "test")
SETTINGS = {"train_data": "team/chats", "eval_ratio": 0, "max_steps": 1, "hidden_size": 16, "report_to": "none"}
# A card that declares the splits makes `datasets` check that it got all of them.
CARD = (
    "---\ndataset_info:\n  splits:\n" + "".join(f"  - name: {name}\n    num_examples: 3\n" for name in SPLITS) + "---\n"
)


class Handler(hub_stand_in._DatasetHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        if hub.is_gated and "/resolve/" in self.path and name != "README.md":
            self._send(b"", 403, {"X-Error-Code": "GatedRepo"})
            return
        if self.command == "GET" and name.endswith(".jsonl"):
            hub.downloaded.add(name)
        super().do_GET()

    do_HEAD = do_GET


@pytest.fixture
def hub():
    rows = {name: [{"messages": chat(name, str(row)), "note": "x" * 10**5} for row in range(3)] for name in SPLITS}
    files = {f"{name}.jsonl": "\n".join(map(json.dumps, rows[name])).encode() for name in SPLITS}
    hub = hub_stand_in.DatasetHub({**files, "README.md": CARD.encode()})
    hub.RequestHandlerClass = Handler
    hub.is_gated = False
    hub.downloaded = set()
    yield hub
    hub.shutdown()


def use_cache(folder, url, rank):
    """With no address, HF_HUB_OFFLINE stays set, as in all tests."""
    import datasets
    from huggingface_hub import constants

    datasets.config.HF_DATASETS_CACHE = folder / "datasets"
    constants.HF_HUB_CACHE = str(folder / "hub")
    if url:
        use_hub(url, rank)


def download_whole(folder, url, rank):
    import datasets

    use_cache(folder, url, rank)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.load_dataset("team/chats")
    raise SystemExit


def test_only_the_splits_in_use_are_downloaded_and_they_train_offline(hub, tmp_path):
    online, offline = partial(use_cache, tmp_path, hub.url), partial(use_cache, tmp_path, None)
    settings = {**SETTINGS, "eval_data": "team/chats#2"}
    assert "HF_HUB_OFFLINE is set" in run(LLM, tmp_path / "run", before=offline, expect=2, **settings).console
    prepared = run(LLM, tmp_path / "run", before=online, prepare_only=True, **settings)
    assert hub.downloaded == {"train.jsonl", "validation.jsonl"}
    assert "Downloading team/chats@train: 0.3 MB in 1 file(s)" in prepared.console

    trained = run(LLM, tmp_path / "run", before=offline, **settings)
    assert trained.status["state"] == "finished" and "Preparing the data" not in trained.console
    other_split = {**SETTINGS, "train_data": "team/chats@test"}
    assert "has not been downloaded" in run(LLM, tmp_path / "other", before=offline, expect=2, **other_split).console


def test_a_whole_download_serves_offline_and_gives_the_same_examples(hub, tmp_path):
    """The first release made such downloads. A resumed run refuses other examples."""
    run(LLM, before=partial(download_whole, tmp_path, hub.url))
    assert len(hub.downloaded) == 3
    settings = {**SETTINGS, "train_data": "team/chats@test#2", "max_steps": 2}
    run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path, None), stop_at_step=1, **settings)
    assert "Resuming" in run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path, hub.url), **settings).console


def test_a_gated_data_set_is_explained(hub, tmp_path):
    hub.is_gated = True
    result = run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path, hub.url), expect=2, **SETTINGS)
    assert "team/chats is a gated data set" in result.console and "hf auth login" in result.console


def numbered_shards(count, rows_in_each):
    rows = [json.dumps({"messages": chat(f"question {row}", "yes")}) for row in range(count * rows_in_each)]
    starts = range(0, len(rows), rows_in_each)
    return {f"train-{start:05d}.jsonl": "\n".join(rows[start : start + rows_in_each]).encode() for start in starts}


def previewed_rows(result):
    lines = (result.path / "preview.jsonl").read_text().splitlines()
    return [int(re.search(r"question (\d+)", json.loads(line)["text"])[1]) for line in lines]


def test_the_validation_split_evaluates_and_the_test_split_is_reported_also_offline(hub, tmp_path):
    settings = {**SETTINGS, "eval_ratio": 0.4, "prepare_only": True}
    online = run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path, hub.url), **settings)
    assert hub.downloaded == {"train.jsonl", "validation.jsonl"}
    assert [online.report[split]["rows_kept"] for split in ("train", "eval")] == [3, 3]
    assert online.report["warnings"][0]["places"] == ["team/chats@test"]
    offline = run(LLM, tmp_path / "again", before=partial(use_cache, tmp_path, None), **settings)
    assert offline.report == online.report


def test_a_count_draws_from_the_whole_split_and_max_samples_fetches_its_start(hub, tmp_path):
    hub.files = numbered_shards(count=6, rows_in_each=80)
    settings = {**SETTINGS, "prepare_only": True, "before": partial(use_cache, tmp_path, hub.url)}
    assert previewed_rows(run(LLM, tmp_path / "start", max_samples=20, **settings)) == list(range(20))
    assert hub.downloaded == {"train-00000.jsonl"}
    rows = previewed_rows(run(LLM, tmp_path / "drawn", **{**settings, "train_data": "team/chats#20"}))
    assert len(set(rows)) == 20 and min(rows) < 120 and max(rows) > 360


def begin_as_an_earlier_release(draws_from_first_rows, folder, url, rank):
    import llm_training.earlier_runs
    from trainyard import data_rules

    def record_the_choice(run):
        run.folder.update_record(**({"streams_hub_rows": True} if draws_from_first_rows else {}))
        return draws_from_first_rows

    use_cache(folder, url, rank)
    data_rules.CURRENT = data_rules.EARLIER
    llm_training.earlier_runs.draws_from_first_rows = record_the_choice


@pytest.mark.parametrize("draws_from_first_rows", [False, True])
def test_an_earlier_run_goes_on_with_the_rows_that_it_drew(draws_from_first_rows, hub, tmp_path):
    hub.files = numbered_shards(count=6, rows_in_each=80)
    settings = {**SETTINGS, "train_data": "team/chats#20", "max_steps": 2}
    released = partial(begin_as_an_earlier_release, draws_from_first_rows, tmp_path, hub.url)
    rows = previewed_rows(run(LLM, tmp_path / "run", before=released, stop_at_step=1, **settings))
    assert (max(rows) < 120) == draws_from_first_rows
    resumed = run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path / "purged", hub.url), **settings)
    assert "Resuming" in resumed.console and previewed_rows(resumed) == rows


def test_downloaded_rows_are_private(hub, tmp_path):
    run(LLM, tmp_path / "run", prepare_only=True, before=partial(use_cache, tmp_path, hub.url), **SETTINGS)
    assert (tmp_path / "datasets/trainyard").stat().st_mode & 0o077 == 0
