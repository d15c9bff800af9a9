"""Data sets on the hub: what is downloaded, and what works without a network."""

import json
import re
from functools import partial

import pytest

from tests import hub_stand_in
from tests.launching import LLM, run
from tests.test_llm_scripts import use_hub
from tests.tiny_llms import chat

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


def test_a_count_fetches_only_the_first_rows_and_they_serve_offline(hub, tmp_path):
    hub.files = numbered_shards(count=6, rows_in_each=80)
    settings = {**SETTINGS, "train_data": "team/chats#20", "max_steps": 2}
    first = run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path, hub.url), stop_at_step=1, **settings)
    assert hub.downloaded == {"train-00000.jsonl", "train-00080.jsonl"}
    rows = previewed_rows(first)
    assert len(set(rows)) == 20 and max(rows) < 120
    assert "first 120 rows only" in first.report["warnings"][0]["message"]
    assert "Resuming" in run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path, None), **settings).console

    # Whatever else has been downloaded, the command means the same examples.
    run(LLM, before=partial(download_whole, tmp_path / "whole", hub.url))
    offline = partial(use_cache, tmp_path / "whole", None)
    assert previewed_rows(run(LLM, tmp_path / "other", before=offline, prepare_only=True, **settings)) == rows


def draw_as_the_first_release(folder, url, rank):
    import llm_training.data

    use_cache(folder, url, rank)
    llm_training.data._draws_from_whole_hub_splits = lambda _run: True


def test_a_run_that_drew_from_the_whole_split_goes_on_with_those_rows(hub, tmp_path):
    hub.files = numbered_shards(count=6, rows_in_each=80)
    settings = {**SETTINGS, "train_data": "team/chats#20", "max_steps": 2}
    released = partial(draw_as_the_first_release, tmp_path, hub.url)
    rows = previewed_rows(run(LLM, tmp_path / "run", before=released, stop_at_step=1, **settings))
    assert max(rows) >= 120
    resumed = run(LLM, tmp_path / "run", before=partial(use_cache, tmp_path / "purged", hub.url), **settings)
    assert "Resuming" in resumed.console and previewed_rows(resumed) == rows
