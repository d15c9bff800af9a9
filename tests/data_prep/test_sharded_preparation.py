"""Preparation in shards: on any number of workers and ranks, after a kill, and after a change to one file."""

import itertools
import os
import re
import signal
from pathlib import Path

import pytest

from data_prep import shards
from data_prep.llm import batches
from data_prep.prepared import open_split
from tests import faults
from tests.launching import LLM, assert_layout, run
from tests.tiny_llms import write_rows

pytestmark = pytest.mark.slow

SHARDS_BEFORE_THE_KILL = 5


def small_shards(_rank):
    batches.BATCH_CHARACTERS = 2000


def die_after_a_few_shards(rank):
    small_shards(rank)
    stored = itertools.count()

    def die_in_time(*_):
        if next(stored) == SHARDS_BEFORE_THE_KILL:
            os.kill(os.getpid(), signal.SIGKILL)

    faults._wrap(shards, "_store", die_in_time)


def write_questions(path, count):
    return write_rows(path, [{"query": f"{path.stem} {number}?", "response": str(number)} for number in range(count)])


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    write_questions(folder / "a.jsonl", 400)
    write_questions(folder / "b.jsonl", 100)
    with (folder / "a.jsonl").open("a") as file:
        file.write("{broken\n")
    return folder


def prepare(data, name, before=small_shards, **options):
    """Preparations of the same name share a cache."""
    settings = {"train_data": data, "cache_dir": data.parent / f"{name}-cache", "on_bad_rows": "skip"}
    return run(LLM, data.parent / name, prepare_only=True, before=before, **settings, **options)


def examples(result):
    folder = re.search(r"Prepared data is in (\S+)", result.console)[1]
    return {split: list(open_split(Path(folder), split).rows) for split in ("train", "eval")}


def shard_counts(result):
    """For each step of the preparation, its shards and those of them that came from the cache."""
    return [tuple(map(int, counts)) for counts in re.findall(r"(\d+) shards, (\d+) from the cache", result.console)]


def test_workers_and_ranks_do_not_change_the_examples(data):
    in_one_piece = prepare(data, "whole", before=None, preprocessing_num_workers=1)
    assert sum(map(len, examples(in_one_piece).values())) == 500
    with_workers = prepare(data, "workers", preprocessing_num_workers=3)
    with_ranks = prepare(data, "ranks", ranks=2, preprocessing_num_workers=2)
    assert_layout(with_ranks, 2, None)
    assert "made by other ranks" in with_ranks.console
    for result in (with_workers, with_ranks):
        assert examples(result) == examples(in_one_piece)
        assert [row["place"] for row in result.report["train"]["left_out"]] == [f"{data}/a.jsonl:401"]


def test_a_killed_preparation_goes_on_and_makes_a_damaged_shard_again(data):
    prepare(data, "run", before=die_after_a_few_shards, expect=-signal.SIGKILL)
    stored = sorted((data.parent / "run-cache/.shards").glob("*/*.arrow"))
    assert len(stored) == SHARDS_BEFORE_THE_KILL
    stored[0].write_bytes(stored[0].read_bytes()[:-20])
    resumed = prepare(data, "run")
    assert sum(reused for _, reused in shard_counts(resumed)) == SHARDS_BEFORE_THE_KILL - 1
    assert examples(resumed) == examples(prepare(data, "unbroken"))


def test_only_the_file_that_changed_is_worked_on_again(data):
    prepare(data, "run")
    write_questions(data / "b.jsonl", 3)
    again = prepare(data, "run")
    assert sum(reused for _, reused in shard_counts(again)) > 20
    assert all(total - reused <= 1 for total, reused in shard_counts(again))
    assert examples(again) == examples(prepare(data, "anew"))
