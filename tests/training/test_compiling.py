"""Compiling changes no result, happens once, is decided once, and may fail."""

import json
import os
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from modeling import packed_attention
from tests import faults
from tests.launching import COSYVOICE, GOLDEN, LLM, PREFERENCE, ROWS, assert_layout, assert_same_run, run
from tests.tiny_llms import save_model, uneven_chats, write_rows
from training import compiling, loop

pytestmark = pytest.mark.slow

SPEECH = {
    "model": GOLDEN / "model",
    "train_data": ROWS,
    "eval_data": ROWS,
    "train_on_eval_data": True,
    "learning_rate": 1e-3,
}
SHORT = {"max_steps": 6, "global_batch_size": 4, "logging_steps": 1, "eval_steps": 3, "report_to": "none"}


def plain_varlen(query, key, value, bounds, _bounds, _longest, _also_longest, *, scale, **_settings):
    row = (torch.arange(query.shape[0])[:, None] >= bounds).sum(1)
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    visible = (row[:, None] == row).tril()
    attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
    return attended.transpose(0, 1)


def take_the_gpus_attention(rank):
    """One call for all rows, with a stand-in for the kernel. A block must then be a single graph."""
    packed_attention.varlen_attn = plain_varlen
    packed_attention._has_flash_kernel = lambda *_: True


def note_graphs(note, rank, backend="eager"):
    """Notes the step in which each graph is traced, and its linear layers. Generating C++ would take minutes."""
    take_the_gpus_attention(rank)
    step = [0]
    faults._before_step(lambda number, _engine: step.__setitem__(0, number))

    def noting_backend(graph, inputs):
        products = sum("linear" in str(node.target) for node in graph.graph.nodes)
        with note.open("a") as file:
            file.write(json.dumps({"step": step[0], "products": products}) + "\n")
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compile = partial(torch.compile, backend=noting_backend, fullgraph=True)


def graphs_in(note):
    return [json.loads(line) for line in note.read_text().splitlines()] if note.exists() else []


def language_settings(folder):
    """Some batches have rows that open alike, and others have none."""
    rows = uneven_chats()
    for row in rows[::2]:
        row["messages"] = [{"role": "system", "content": "Answer in a few words. " * 3}, *row["messages"][-2:]]
    rows = write_rows(folder / "rows.jsonl", [{**row, "rejected_response": "no"} for row in rows])
    return {
        "model": save_model(folder / "model", "llama"),
        "train_data": rows,
        "eval_data": rows,
        "train_on_eval_data": True,
    }


@pytest.mark.parametrize(
    ("script", "stage", "options"),
    [
        (LLM, None, {"train_type": "lora", "gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        (PREFERENCE, 2, {"train_type": "full", "deepspeed": "zero2"}),
    ],
    ids=["lora", "dpo"],
)
def test_a_run_compiles_before_its_first_step_and_trains_alike(script, stage, options, tmp_path):
    settings = {**SHORT, **language_settings(tmp_path), **options}
    noting = partial(note_graphs, tmp_path / "note")
    compiled = run(script, tmp_path / "compiled", torch_compile=True, before=noting, **settings)
    assert_layout(compiled, 1, stage)
    assert "compiling failed" not in compiled.console
    assert {graph["step"] for graph in graphs_in(tmp_path / "note")} == {0}
    assert_same_run(compiled, run(script, tmp_path / "plain", **settings), 1e-4, near_zero=1e-6)


def note_weights_left_gathered(folder, rank):
    """Counts the blocks' matrices whose gathered memory is still held when the backward pass begins."""
    note_graphs(folder / "graphs", rank, backend="aot_eager")  # this one decides what the backward pass keeps
    gathered = []

    def watch(block, _arguments):
        matrices = [weight for weight in block.parameters() if weight.ndim == 2]
        gathered.extend(StorageWeakRef(weight.untyped_storage()) for weight in matrices)

    def count(*_):
        held = sum(not storage.expired() for storage in gathered)
        (folder / f"held-{rank}").write_text(json.dumps([len(gathered), held]))

    def plant(number, engine):
        if number == 3:
            for block in engine.model.backbone.layers:
                block.register_forward_pre_hook(watch)
            engine.wrapped.module.register_forward_hook(count)

    faults._before_step(plant)


def test_under_zero3_compiled_blocks_train_alike_and_let_go_of_their_weights(zero3_without_reuse, tmp_path):
    settings = {**SHORT, **SPEECH, "eval_data": None, "train_on_eval_data": None, "eval_ratio": 0, "max_steps": 3}
    layout = {"ranks": 2, "deepspeed": zero3_without_reuse, "torch_compile": True}
    noting = partial(note_weights_left_gathered, tmp_path)
    compiled = run(COSYVOICE, tmp_path / "compiled", before=noting, **layout, **settings)
    assert_layout(compiled, 2, 3)
    assert "compiling failed" not in compiled.console
    assert {graph["step"] for graph in graphs_in(tmp_path / "graphs")} == {0}
    assert json.loads((tmp_path / "held-0").read_text()) == [14, 0]
    assert_same_run(compiled, run(COSYVOICE, tmp_path / "plain", **settings), 1e-4)


def as_if_it_repaid(note, rank):
    note_graphs(note, rank)
    compiling.repays_compiling = lambda *_: True


def test_a_resumed_run_decides_as_it_did_and_ends_bit_identical(tmp_path):
    settings = {**SHORT, **SPEECH, "precision": "bf16"}
    unbroken = run(COSYVOICE, tmp_path / "unbroken", before=partial(as_if_it_repaid, tmp_path / "first"), **settings)
    # The softmax has no product, and a layer has four instead of seven.
    assert {graph["products"] for graph in graphs_in(tmp_path / "first")} == {0, 4}

    folder = tmp_path / "resumed"
    run(COSYVOICE, folder, stop_at_step=2, before=partial(as_if_it_repaid, tmp_path / "second"), **settings)
    resumed = run(COSYVOICE, folder, before=partial(note_graphs, tmp_path / "third"), **settings)
    assert graphs_in(tmp_path / "third")
    assert_same_run(resumed, unbroken)

    refusing = partial(as_if_it_repaid, tmp_path / "fourth")
    eager = run(COSYVOICE, tmp_path / "eager", torch_compile=False, before=refusing, **settings)
    assert not graphs_in(tmp_path / "fourth")
    assert unbroken.series("loss") == pytest.approx(eager.series("loss"), rel=0.02)


def test_without_a_compiler_the_run_says_so_and_goes_on(tmp_path):
    settings = {**SHORT, **SPEECH, "gradient_checkpointing": True}
    result = run(COSYVOICE, tmp_path / "failed", torch_compile=True, before=lose_the_compiler, **settings)
    assert result.console.count("compiling failed") == 2 and "Traceback" not in result.console
    assert set(result.status["fast_paths_off"]) == {"compiled_blocks", "compiled_loss"}
    assert_same_run(result, run(COSYVOICE, tmp_path / "plain", **settings), 1e-4)


def fail_at_graphs_for_evaluation(rank):
    take_the_gpus_attention(rank)

    def backend(graph, _inputs):
        if rank == 1 and faults_are_due:
            raise RuntimeError("planted")
        return graph

    faults_are_due = []
    faults._wrap(loop, "evaluate", lambda *_: faults_are_due.append(True))
    torch.compile = partial(torch.compile, backend=backend)


def test_a_compiler_that_fails_later_on_one_rank_is_switched_off_on_all(tmp_path):
    settings = {**SHORT, **SPEECH, "ranks": 2}
    result = run(COSYVOICE, tmp_path / "failed", torch_compile=True, before=fail_at_graphs_for_evaluation, **settings)
    assert "on rank 1, compiling failed" in result.status["fast_paths_off"]["compiled_blocks"]
    assert_same_run(result, run(COSYVOICE, tmp_path / "plain", **settings), 1e-4)


def lose_the_compiler(rank):
    take_the_gpus_attention(rank)
    torch._inductor.config.cpp.cxx = (None, "no-such-compiler")


@pytest.mark.parametrize(
    ("device", "steps", "tokens", "expected"),
    [("cuda", 500, 0, True), ("cuda", 20, 4e6, True), ("cuda", 100, 8e5, False), ("cpu", 10**6, 1e9, False)],
)
def test_long_runs_on_a_gpu_compile(device, steps, tokens, expected):
    assert compiling.repays_compiling(torch.device(device), steps, tokens) is expected


def test_compiled_code_is_kept_unless_the_user_chose_a_place(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setattr(os, "environ", {"TORCHINDUCTOR_CACHE_DIR": default_cache_dir()})
    compiling.keep_compiled_code_in(tmp_path / "ours")
    assert cache_dir() == str(tmp_path / "ours")
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / "ours/triton")  # and not in the home folder
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "theirs")
    compiling.keep_compiled_code_in(tmp_path / "ours")
    assert cache_dir() == str(tmp_path / "theirs")
