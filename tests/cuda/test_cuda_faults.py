"""Faults planted in the simulated card. The run names the path, goes on without it, and follows the sound curve."""

import json
from functools import partial

import pytest
import torch

from tests import card_faults
from tests.launching import COSYVOICE, GENERATE, GOLDEN, GRPO, LLM, PREFERENCE, ROWS, SYNTHESIZE, assert_same_run
from tests.on_card import run_on_card
from tests.simulated_card import notes, stand_ins
from tests.simulated_card.card import Card
from tests.tiny_llms import save_model, uneven_chats, write_rows
from training import self_check, train

pytestmark = pytest.mark.slow

SHORT = {"max_steps": 3, "global_batch_size": 4, "logging_steps": 1, "report_to": "none", "eval_ratio": 0}
SPEECH = {**SHORT, "model": GOLDEN / "model", "train_data": ROWS, "learning_rate": 1e-3}
run_with_fault = partial(run_on_card, card=Card(traces_backward=False), may_fall_back=True)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return run_on_card(COSYVOICE, tmp_path_factory.mktemp("sound"), card=Card(), **SPEECH)


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    rows = write_rows(folder / "rows.jsonl", [{**row, "rejected_response": "no"} for row in uneven_chats()])
    return {**SHORT, "model": save_model(folder / "model", "llama", hidden_size=64), "train_data": rows}


def assert_names(result, *paths):
    assert set(result.status["fast_paths_off"]) == set(paths)
    assert not set(result.status["fast_paths"]) & set(paths)
    for path in paths:
        assert f"the fast path {path} is switched off" in (result.path / "logs/rank-0.log").read_text()


def assert_follows(result, sound, tolerance=0.03):
    assert result.status["state"] == "finished"
    for name in ("loss", "grad_norm"):
        assert result.series(name) == pytest.approx(sound.series(name), rel=tolerance)


@pytest.mark.parametrize(
    ("fault", "paths", "options"),
    [
        (card_faults.attention_gradients_too_large, ["fused_attention", "flash_attention"], {}),
        (card_faults.boundaries_left_on_the_host, ["flash_attention"], {}),
        (card_faults.head_gradient_lost, ["chunked_loss"], {}),
        (card_faults.compiled_block_wrong, ["compiled_blocks"], {"torch_compile": True}),
        pytest.param(
            card_faults.compiled_block_gradients_wrong,
            ["compiled_blocks"],
            {"torch_compile": True},
            marks=pytest.mark.cuda,
        ),
        (card_faults.compiled_loss_wrong, ["compiled_loss"], {"torch_compile": True}),
    ],
)
def test_a_wrong_path_is_named_and_the_run_follows_the_sound_curve(fault, paths, options, sound, tmp_path):
    result = run_with_fault(COSYVOICE, tmp_path, before=fault, **options, **SPEECH)
    assert_names(result, *paths)
    assert_follows(result, sound)


def without_the_check(fault, rank):
    fault(rank)
    self_check.check_kernels = lambda *_: None


def test_without_the_check_such_a_fault_does_spoil_the_curve(sound, tmp_path):
    fault = partial(without_the_check, card_faults.attention_gradients_too_large)
    with pytest.raises(AssertionError):
        assert_follows(run_on_card(COSYVOICE, tmp_path, card=Card(), before=fault, **SPEECH), sound)


def test_a_backward_pass_that_raises_on_one_rank_of_zero3_goes_off_on_all(sound, zero3_without_reuse, tmp_path):
    fault = partial(card_faults.on_rank, 1, card_faults.flash_backward_raises)
    result = run_with_fault(COSYVOICE, tmp_path, ranks=2, deepspeed=zero3_without_reuse, before=fault, **SPEECH)
    assert_names(result, "flash_attention")
    assert "on rank 1, RuntimeError: CUDA error" in result.status["fast_paths_off"]["flash_attention"]
    assert_follows(result, sound)


def test_after_a_death_in_the_check_the_same_command_goes_on_without_that_path(sound, tmp_path):
    command = partial(run_with_fault, COSYVOICE, tmp_path, before=card_faults.flash_backward_kills, **SPEECH)
    command(expect=-9)
    result = command()
    assert_names(result, "flash_attention")
    assert "died" in result.status["fast_paths_off"]["flash_attention"]
    assert_follows(result, sound)


def test_a_resume_keeps_the_verdict_on_a_sound_card(tmp_path):
    faulty = partial(run_with_fault, COSYVOICE, before=card_faults.flash_gradients_too_large, **SPEECH)
    faulty(tmp_path / "resumed", stop_at_step=1)
    resumed = run_with_fault(COSYVOICE, tmp_path / "resumed", **SPEECH)
    assert_names(resumed, "flash_attention")
    assert "_flash_attention_forward" not in resumed.notes[notes.KERNELS]
    assert_same_run(resumed, faulty(tmp_path / "unbroken"))


def test_a_kill_while_a_trusted_path_is_tried_again_changes_nothing(sound, tmp_path):
    command = partial(run_on_card, COSYVOICE, tmp_path, card=Card(), **SPEECH)
    command(stop_at_step=1)
    command(before=card_faults.flash_backward_kills, expect=-9)
    assert_same_run(command(), sound)


def test_one_flag_takes_the_plain_path_throughout(sound, tmp_path):
    result = run_on_card(COSYVOICE, tmp_path, card=Card(), fast_paths=False, torch_compile=True, **SPEECH)
    assert result.status["fast_paths"] == [] and notes.COMPILED_GRAPHS not in result.notes
    assert not [kernel for kernel in result.notes[notes.KERNELS] if "attention" in kernel]
    assert_follows(result, sound)


@pytest.mark.parametrize("script", [LLM, GRPO], ids=["llm", "grpo"])
def test_the_plain_path_of_a_language_model_works_under_zero3(script, language, online, zero3_without_reuse, tmp_path):
    settings = {**(online if script == GRPO else language), "precision": "fp32", "train_type": "full", "ranks": 2}
    plain = {"fast_paths": False, "deepspeed": zero3_without_reuse, "gradient_checkpointing": True}
    result = run_with_fault(script, tmp_path / "plain", **plain, **settings)
    assert result.status["fast_paths"] == [] and notes.CUDA_GRAPHS not in result.notes
    fast = run_on_card(script, tmp_path / "fast", card=Card(), **settings)
    assert result.series("grad_norm") == pytest.approx(fast.series("grad_norm"), rel=1e-3)


def watch_the_check(path, rank):
    """Notes the check's peak memory, and whether it has changed a weight or the random state."""
    check_kernels = train._check_kernels

    def state_of(engine):
        weights = [weight.detach().cpu().flatten() for weight in engine.model.state_dict().values()]
        return torch.cat([*weights, torch.get_rng_state(), torch.cuda.get_rng_state()])

    def watched(run, task, engine, *others):
        before = state_of(engine)
        check_kernels(run, task, engine, *others)
        peak_mb = torch.cuda.max_memory_allocated() / 2**20
        path.write_text(json.dumps({"peak_mb": peak_mb, "untouched": torch.equal(before, state_of(engine))}))
        torch.cuda.reset_peak_memory_stats()

    train._check_kernels = watched


def test_the_check_leaves_no_trace_and_needs_less_memory_than_a_step(tmp_path):
    watching = partial(watch_the_check, tmp_path / "seen")
    shape = {"model": None, "hidden_size": 128, "num_hidden_layers": 4, "attention_dropout": 0.1, "max_steps": 2}
    result = run_on_card(COSYVOICE, tmp_path / "run", card=Card(), before=watching, **{**SPEECH, **shape})
    seen = json.loads((tmp_path / "seen").read_text())
    assert seen["untouched"] and seen["peak_mb"] <= result.series("peak_memory_mb")[2]


def wrong_flash_results(_rank):
    honest = stand_ins.packed_rows
    stand_ins.packed_rows = lambda tensors, *others: honest(
        [tensors[0], tensors[1], 2 * tensors[2], *tensors[3:]], *others
    )


def test_the_reference_pass_is_checked_before_its_scores_are_stored(language, tmp_path):
    result = run_with_fault(PREFERENCE, tmp_path, before=wrong_flash_results, **{**language, "max_steps": 1})
    assert_names(result, "flash_attention")
    assert result.series("margin")[1] == pytest.approx(0, abs=0.05)  # the policy starts as its own reference


@pytest.fixture(scope="module")
def online(language):
    sampling = {"reward_funcs": "repetition", "max_completion_length": 8, "num_generations": 4, "top_k": 2}
    return {**language, **sampling, "global_batch_size": 2, "max_steps": 2, "train_type": "full", "learning_rate": 0.02}


@pytest.fixture(scope="module")
def without_graphs(online, tmp_path_factory):
    return run_on_card(GRPO, tmp_path_factory.mktemp("eager"), card=Card(), rollout_cuda_graph=False, **online)


@pytest.mark.parametrize(
    "fault", [card_faults.capture_fails, card_faults.counter_leaves_the_graph, card_faults.graph_keeps_old_weights]
)
def test_rollouts_with_a_bad_graph_are_those_without_one(fault, online, without_graphs, tmp_path):
    result = run_with_fault(GRPO, tmp_path, before=fault, **online)
    assert_names(result, "cuda_graphs")
    assert_same_run(result, without_graphs)


@pytest.mark.cuda
def test_wrong_compiled_decoding_is_named(online, tmp_path):
    result = run_with_fault(GRPO, tmp_path, before=card_faults.compiled_decoding_wrong, torch_compile=True, **online)
    assert_names(result, "compiled_decoding")


@pytest.mark.parametrize("fault", [card_faults.capture_fails, card_faults.replay_skips_a_kernel])
def test_speech_and_batches_of_text_survive_a_bad_graph(fault, language, tmp_path):
    text = {"model": language["model"], "input": language["train_data"], "max_new_tokens": 6}
    speech = {"model": GOLDEN / "model", "text": "Hi."}
    for script, settings, suffix in ((GENERATE, text, "jsonl"), (SYNTHESIZE, speech, "json")):
        faulty, eager = tmp_path / f"faulty.{suffix}", tmp_path / f"eager.{suffix}"
        console = run_with_fault(script, before=fault, output=faulty, **settings).console
        assert "cuda_graphs is switched off" in console and "Traceback" not in console
        run_on_card(script, card=Card(), cuda_graph=False, output=eager, **settings)
        assert faulty.read_text() == eager.read_text()


def test_the_card_refuses_a_host_tensor_in_a_collective(tmp_path):
    fault = card_faults.host_tensor_sent_to_nccl
    result = run_with_fault(COSYVOICE, tmp_path, ranks=2, before=fault, expect=1, **SPEECH)
    assert "No backend type associated with device type cpu" in result.console
