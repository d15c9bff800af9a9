"""Each rank saves and loads its own share, a save need not stop training, and a wrong partition is never saved."""

import json
import math
import os
import stat
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests import faults
from tests.launching import COSYVOICE, GOLDEN, ROWS, TOY, assert_layout, assert_same_run, run
from training import checkpoint_format
from training.checkpoint_format import read_checkpoint
from training.checkpoints import background_save, checkpoint, saving
from training.engines.engine import ReplicatedEngine
from training.engines.shards import split_evenly
from training.engines.zero_engine import ShardedEngine
from training.launch import deepspeed_config, host_memory

pytestmark = pytest.mark.slow

SPEECH = {"model": GOLDEN / "model", "train_data": ROWS, "global_batch_size": 4, "report_to": "none"}
SHORT = {"max_steps": 8, "save_steps": 2, "save_total_limit": 1, "dropout": 0.3, "batch_norm": True}
LLAMA_3_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=9), st.integers(1, 12))
def test_an_even_split_gives_every_element_to_one_rank(sizes, world_size):
    loads = [0] * world_size
    for size, spans in zip(sizes, split_evenly(dict(enumerate(sizes)), world_size).values(), strict=True):
        assert spans and [index for span in spans for index in range(span.start, span.end)] == list(range(size))
        for span in spans:
            loads[span.rank] += span.end - span.start
    assert max(loads) <= math.ceil(sum(sizes) / world_size)


@pytest.fixture(scope="module")
def llama_3_70b():
    with torch.device("meta"):
        return dict(LlamaForCausalLM(LlamaConfig(**LLAMA_3_70B)).named_parameters())


def engine_on_meta(parameters, stage, rank, world_size):
    """A real engine's way of choosing its shards, over tensors that take no memory."""
    from deepspeed.utils import lazy_init_hp_params_optimizer_state, link_hp_params

    engine = object.__new__(ShardedEngine if stage else ReplicatedEngine)
    engine.world = SimpleNamespace(rank=rank, size=world_size, is_main=rank == 0)
    engine.zero_stage = stage
    engine.trainable = parameters
    engine.shapes = {name: parameter.shape for name, parameter in parameters.items()}
    engine.moments = ["exp_avg", "exp_avg_sq"]
    engine._buffer_names = []

    def partition_for(elements):
        return torch.empty(math.ceil(elements / world_size), device="meta")

    if stage == 3:
        engine._zero = SimpleNamespace(_get_fp32_opt_state_partition=lambda each, *_: (partition_for(each.numel()), 0))
    elif stage:
        flat, tensors = partition_for(sum(map(torch.numel, parameters.values()))), list(parameters.values())
        link_hp_params(tensors, flat, {}, {}, False, 0, rank * len(flat), len(flat), None)
        lazy_init_hp_params_optimizer_state(tensors, flat, {flat: dict.fromkeys(engine.moments, flat)})
    else:
        engine._state_of = lambda parameter: dict.fromkeys(engine.moments, parameter)
    return engine


@pytest.mark.parametrize("world_size", [8, 64])
@pytest.mark.parametrize("stage", [None, 2, 3])
def test_no_rank_saves_more_than_its_share_of_llama_3_70b(stage, world_size, llama_3_70b):
    """There is no process group here, so a rank that tried to receive a tensor would fail."""
    total = 12 * sum(parameter.numel() for parameter in llama_3_70b.values())
    assert round(total / 1e9) == 847
    written = []
    for rank in range(world_size):
        parts = checkpoint.shards_to_save(engine_on_meta(llama_3_70b, stage, rank, world_size))
        written.append(sum(shard.values.nbytes for shards in parts.values() for shard in shards))
    assert sum(written) == total
    assert max(written) <= 1.001 * total / world_size


def note_reading(folder, rank):
    read = checkpoint_format.StoredTensors.read

    def noted(self, key, start, end):
        with (folder / f"read-{rank}").open("a") as file:
            file.write(f"{end - start}\n")
        return read(self, key, start, end)

    checkpoint_format.StoredTensors.read = noted


@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero2", 2), ("zero3", 3)])
def test_three_ranks_write_and_read_a_third_each(deepspeed, stage, tmp_path):
    options = {**SPEECH, "ranks": 3, "deepspeed": deepspeed, "max_steps": 2}
    folder = run(COSYVOICE, tmp_path / "run", stop_at_step=1, **options).path / "checkpoint-1"
    written = [0, 0, 0]
    for path in folder.glob("*.safetensors"):
        written[int(path.stem[-5:]) % 3] += sum(map(torch.numel, load_file(path).values()))
        assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE((folder / "checkpoint.json").stat().st_mode)
    resumed = run(COSYVOICE, tmp_path / "run", before=partial(note_reading, tmp_path), **options)
    assert_layout(resumed, 3, stage)
    read = [sum(map(int, (tmp_path / f"read-{rank}").read_text().split())) for rank in range(3)]
    assert sum(read) == sum(written) == 3 * sum(map(torch.numel, resumed.weights.values()))
    assert max(*read, *written) < 1.05 * sum(written) / 3

    stored = read_checkpoint(resumed.path / "checkpoint-2").model
    assert torch.equal(stored["llm_decoder.weight"], resumed.weights["llm_decoder.weight"])


def mix_up_partitions_at_the_start(rank):
    """DeepSpeed's map from parameters to partitions is wrong under this key, which a JSON file can no longer set."""
    for_engine = deepspeed_config.DeepSpeedConfig.for_engine

    def with_round_robin(*arguments):
        config = for_engine(*arguments)
        config["zero_optimization"]["round_robin_gradients"] = True
        return config

    deepspeed_config.DeepSpeedConfig.for_engine = with_round_robin


def mix_up_partitions_in_step_4(rank):
    step = ShardedEngine.step
    steps = []

    def step_and_shift(engine, learning_rate):
        norm = step(engine, learning_rate)
        steps.append(norm)
        if rank == 1 and len(steps) == 4:
            for partition in engine._partitions():
                partition.data.copy_(partition.data.roll(1))
        return norm

    ShardedEngine.step = step_and_shift


@pytest.mark.parametrize(
    ("plant", "deepspeed", "precision", "checkpoints"),
    [
        (mix_up_partitions_at_the_start, "zero2", "fp32", []),
        (mix_up_partitions_at_the_start, "zero2", "bf16", []),
        (mix_up_partitions_in_step_4, "zero1", "fp32", [2]),
        (mix_up_partitions_in_step_4, "zero3_offload", "bf16", [2]),
    ],
)
def test_a_mix_up_of_partitions_is_caught(plant, deepspeed, precision, checkpoints, tmp_path):
    options = {**SPEECH, "ranks": 2, "deepspeed": deepspeed, "precision": precision, "max_steps": 4, "save_steps": 2}
    failed = run(COSYVOICE, tmp_path, before=plant, expect=1, **options)
    assert "does not hold the model's weights" in failed.status["message"] and "Traceback" not in failed.console
    assert failed.checkpoints == checkpoints and not (tmp_path / "final").exists()


def hold_background_writes(release_at_step, then, rank):
    """The second save's files are held back on the last rank until training has reached a later step."""
    background_save.LEAST_BYTES = 0
    released = threading.Event()

    def hold(path, _tensors):
        is_last_rank = rank == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if "checkpoint-4" in str(path) and path.name.startswith("optimizer") and is_last_rank:
            assert released.wait(100), "training waited for the save"
            then()

    faults._wrap(checkpoint, "_write_file", hold)
    faults._before_step(lambda number, _engine: released.set() if number == release_at_step else None)


def nothing():
    pass


def linger():
    time.sleep(1.2)


def fill_disk():
    raise OSError(28, os.strerror(28))


@pytest.mark.parametrize(("ranks", "deepspeed", "stage"), [(1, None, None), (2, None, None), (2, "zero3_offload", 3)])
def test_a_kill_during_a_background_save_changes_nothing(ranks, deepspeed, stage, tmp_path):
    options = {**SHORT, "ranks": ranks, "deepspeed": deepspeed}
    unbroken = run(TOY, tmp_path / "unbroken", **options)
    folder = tmp_path / "killed"
    killed = run(TOY, folder, before=partial(hold_background_writes, 6, faults.die), expect=None, **options)
    assert killed.reached(5) and killed.checkpoints == [2] and list(folder.glob(".checkpoint-4.partial/model-*"))

    # This time the save is written after step 5 has changed the weights. It must still hold those of step 4.
    held = partial(hold_background_writes, 6, nothing)
    assert run(TOY, folder, before=held, stop_at_step=6, **{**options, "save_total_limit": 0}).checkpoints == [2, 4, 6]
    resumed = run(TOY, folder, resume_from_checkpoint=folder / "checkpoint-4", **options)
    assert_layout(resumed, ranks, stage)
    assert_same_run(resumed, unbroken)
    assert not list(folder.glob(".*partial"))


def test_a_failed_background_write_fails_the_run_and_keeps_the_checkpoint_before(tmp_path):
    options = {**SHORT, "ranks": 2, "deepspeed": "zero2"}
    failed = run(TOY, tmp_path, before=partial(hold_background_writes, 5, fill_disk), expect=1, **options)
    assert failed.status["state"] == "failed" and "checkpoint-4: No space left" in failed.status["message"]
    assert failed.checkpoints == [2] and not list(tmp_path.glob(".*partial")) and "Traceback" not in failed.console


def test_a_stop_waits_for_the_save_and_a_slow_save_is_warned_of(tmp_path):
    held = partial(hold_background_writes, 5, linger)
    options = {**SHORT, "save_total_limit": 0, "environment": {saving.SIGNAL_LEAD: "1"}}
    stopped = run(TOY, tmp_path, ranks=2, before=held, stop_at_step=5, **options)
    assert stopped.status["state"] == "stopped" and stopped.checkpoints == [2, 4, 5]
    assert "and training paused for" in stopped.console and "comes only 1 s before" in stopped.console


def without_memory(rank):
    background_save.LEAST_BYTES = 0
    host_memory.available_bytes = lambda: 10**12 if rank == 0 else 100
    background_save.BackgroundSave.start = None


def test_one_host_short_of_memory_makes_all_save_in_the_foreground(tmp_path):
    result = run(TOY, tmp_path, ranks=2, before=without_memory, **SHORT)
    assert result.console.count("lacks the memory for a snapshot") == 1 and result.checkpoints == [8]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/memory.stat": "anon 1000\nfile 3000\nshmem 500\n"}),
        (
            "4:memory:/job/step",
            {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1500\ntotal_cache 3000\n"},
        ),
    ],
)
def test_a_jobs_memory_limit_counts(membership, files, tmp_path, monkeypatch):
    for name, content in {**files, "job/step/memory.max": "max", "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    assert host_memory.available_bytes() == 3500


def note_timeouts(note, rank):
    def write(_number, engine):
        backend = engine._zero.dp_process_group._get_backend(torch.device("cpu"))
        note.write_text(json.dumps(backend.options._timeout.total_seconds()))

    faults._before_step(write)


@pytest.mark.parametrize("deepspeed", ["zero2", "zero3"])
def test_the_timeout_reaches_zeros_collectives(deepspeed, tmp_path):
    noting = partial(note_timeouts, tmp_path / "note")
    run(TOY, tmp_path / "run", ranks=2, deepspeed=deepspeed, ddp_timeout=7200, max_steps=1, before=noting)
    assert json.loads((tmp_path / "note").read_text()) == 7200
