"""Preparation in shards: on any number of workers and ranks, after a kill, and after a change to one file."""

import itertools
import os
import re
import signal
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from data_prep import shards
from data_prep.examples import Example, make_examples
from data_prep.llm import batches
from data_prep.parallel import start_workers
from data_prep.prepared import open_split
from tests import faults
from tests.launching import LLM, Launch, assert_layout, run, wait_until
from tests.tiny_llms import write_rows
from trainyard.errors import DataError

pytestmark = pytest.mark.slow

pytestmark = pytest.mark.slow

SHARDS_BEFORE_THE_KILL = 5


def small_shards(_rank):
    batches.BATCH_CHARACTERS = 2000


def in_several_waves(rank):
    small_shards(rank)
    shards._WAVE_BLOCKS_PER_WORKER = 4


def die_after_a_few_shards(rank):
    small_shards(rank)
    stored = itertools.count()

    def die_in_time(*_):
        if next(stored) == SHARDS_BEFORE_THE_KILL:
            os.kill(os.getpid(), signal.SIGKILL)

    faults._wrap(shards.Shard, "write", die_in_time)


def stall_in_workers(folder, rank):
    """Each worker leaves a file that is named by its process id, and waits for the file `go`."""
    small_shards(rank)
    main = os.getpid()

    def stall(*_):
        if os.getpid() != main:
            (folder / f"{os.getpid()}.worker").touch()
            wait_until((folder / "go").exists)

    faults._wrap(shards.Shard, "write", stall)


def fail_on_rank_1(rank):
    small_shards(rank)
    if rank == 1:
        faults._wrap(shards.Shard, "write", lambda *_: 1 / 0)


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
    with_ranks = prepare(data, "ranks", before=in_several_waves, ranks=2, preprocessing_num_workers=4)
    assert_layout(with_ranks, 2, None)
    assert "made by other ranks" in with_ranks.console
    with_a_failing_rank = prepare(data, "failing", before=fail_on_rank_1, ranks=2, preprocessing_num_workers=2)
    assert "Rank 1: ZeroDivisionError" in with_a_failing_rank.console
    assert "made by other ranks" not in with_a_failing_rank.console
    for result in (with_workers, with_ranks, with_a_failing_rank):
        assert examples(result) == examples(in_one_piece)
        assert [row["place"] for row in result.report["train"]["left_out"]] == [f"{data}/a.jsonl:401"]


def test_a_killed_preparation_goes_on_and_makes_a_damaged_shard_again(data):
    prepare(data, "run", before=die_after_a_few_shards, preprocessing_num_workers=1, expect=-signal.SIGKILL)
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


@pytest.fixture
def stalled(data):
    """A preparation whose two workers are at work, the workers, and all the processes that it has started."""
    folder = data.parent
    settings = {"train_data": data, "cache_dir": folder / "cache", "on_bad_rows": "skip", "prepare_only": True}
    before = partial(stall_in_workers, folder)
    launch = Launch(LLM, folder / "run", before=before, preprocessing_num_workers=2, **settings)
    wait_until(lambda: len(list(folder.glob("*.worker"))) == 2)
    workers = [psutil.Process(int(file.stem)) for file in folder.glob("*.worker")]
    yield launch, workers, psutil.Process(launch.processes[0].pid).children(recursive=True)
    launch.kill()


def wait_for_the_end_of(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, processes)), seconds=20)


def test_no_worker_outlives_a_killed_preparation(stalled):
    launch, _, children = stalled
    launch.kill()
    wait_for_the_end_of(children)


def test_the_death_of_a_worker_is_explained(stalled):
    launch, workers, children = stalled
    workers[0].kill()
    launch.wait(1)
    assert "a process that prepares the data died without a message" in launch.status["message"]
    assert "Traceback" not in launch.console
    wait_for_the_end_of(children)


def test_a_signal_to_every_process_stops_the_preparation_cleanly(stalled):
    launch, _, children = stalled
    for process in (*children, launch.processes[0]):
        os.kill(process.pid, signal.SIGTERM)
    launch.wait(0)
    assert launch.status["state"] == "stopped"
    wait_for_the_end_of(children)


@pytest.mark.parametrize("in_threads", [False, True])
def test_any_function_can_make_examples_and_errors_keep_their_type(in_threads, tmp_path):
    unpicklable = (number for number in ())

    def make(number):
        assert unpicklable
        if number == 13:
            raise KeyError("unlucky")
        return Example(f"row {number}", {"id": str(number), "process": os.getpid()}, 1, b"")

    def cut_short():
        yield from range(20, 32)
        raise DataError("the file ends early")

    schema = pa.schema({"id": pa.string(), "process": pa.int64()})
    with start_workers(2, tmp_path / "shards") as workers:
        made = partial(make_examples, workers, schema, make, items_per_shard=1, in_threads=in_threads)
        rows = [example.row for example in made(range(10))]
        assert [row["id"] for row in rows] == [str(number) for number in range(10)]
        assert {row["process"] == os.getpid() for row in rows} == {in_threads}
        with pytest.raises(KeyError, match="unlucky"):
            list(made(range(10, 20)))
        with pytest.raises(DataError, match="the file ends early"):
            list(made(cut_short()))
    assert [path.name for path in tmp_path.iterdir()] == ["shards"]
