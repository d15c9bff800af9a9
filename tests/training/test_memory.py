"""Micro-batches that fit, the estimate before a run, and the share of a GPU that a run uses."""

import json
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from llm_training.options import LanguageModelOptions
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.layout import lay_out, pack
from modeling.cosyvoice.parts import Parts
from scripts.train_cosyvoice import compute_loss
from tests import faults
from tests.launching import AUDIO_GOLDEN, COSYVOICE, GOLDEN, ROWS, TOY, assert_layout, assert_same_run, run
from training import loader, token_limit, update
from training.launch.deepspeed_config import load_deepspeed_config
from training.options import TrainingOptions
from training.reports import mfu
from training.reports.memory_estimate import ModelSize, estimate

pytestmark = pytest.mark.slow

SPEECH = {"model": GOLDEN / "model", "train_data": ROWS, "report_to": "none", "logging_steps": 1}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 5000), st.integers(1, 50), st.integers(30, 100), st.integers(100, 10**5), st.integers(1, 10**6))
def test_the_search_never_tries_too_much_and_ends_near_the_most(fixed, per_token, longest, needed, spare):
    room = 2 * fixed + per_token * longest + spare

    def headroom_after(tokens):
        assert fixed + per_token * tokens <= room
        return tokens, room / (fixed + per_token * tokens)

    limit = token_limit.largest_that_fits(headroom_after, longest, needed)
    most = (room - fixed) // per_token
    assert longest <= limit <= most
    assert limit >= 0.8 * min(most, needed) - 2


def small_devices(note, rank):
    """A token takes a byte, and rank 1 has the least room. Each micro-batch's tokens are noted."""
    tokens = []
    faults._wrap(update.Update, "_accumulate", lambda self, index, *_: note_tokens(self._micro_batches[index]))
    token_limit._DeviceMemory.room = lambda _: 70 if rank else 1000
    token_limit._DeviceMemory.peak_growth = lambda _: tokens[-1]

    def note_tokens(micro_batch):
        tokens.append(len(micro_batch.batch["points"]))
        with note.open("a") as file:
            file.write(f"{tokens[-1]}\n")


def no_measuring(rank):
    token_limit._measure = None


@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero2", 2), ("zero3", 3)])
def test_auto_fits_the_smallest_rank_and_changes_no_result(deepspeed, stage, tmp_path):
    options = {"ranks": 2, "deepspeed": deepspeed, "max_steps": 4, "global_batch_size": 13}
    options |= {"dropout": 0.2, "batch_norm": True}  # these would show any trace of the trials
    small = partial(small_devices, tmp_path / "note")
    stopped = run(TOY, tmp_path / "auto", max_tokens_per_device="auto", stop_at_step=2, before=small, **options)
    progress = json.loads((stopped.path / "checkpoint-2/checkpoint.json").read_text())["progress"]
    (limit,) = progress["token_limits"].values()
    assert 60 <= limit <= 70 and max(map(int, (tmp_path / "note").read_text().split())) <= 70

    resumed = run(TOY, stopped.path, max_tokens_per_device="auto", before=no_measuring, **options)
    assert_layout(resumed, 2, stage)
    assert_same_run(resumed, run(TOY, tmp_path / "given", max_tokens_per_device=limit, **options))


def on_a_known_card(rank):
    mfu.peak_flops = lambda device, precision: 1e12


def test_auto_takes_a_whole_step_where_it_fits_and_mfu_follows_from_the_speed(tmp_path):
    options = {**SPEECH, "global_batch_tokens": 400, "max_steps": 2, "max_tokens_per_device": "auto"}
    result = run(COSYVOICE, tmp_path, before=on_a_known_card, **options)
    assert "--max_tokens_per_device auto is 400" in result.console
    weights = sum(tensor.numel() for name, tensor in result.weights.items() if "embed" not in name)
    flops_per_token = result.series("mfu")[2] * 1e12 / result.series("tokens_per_second")[2]
    assert 0.7 < flops_per_token / (6 * weights) < 3


def test_a_stored_limit_does_not_outlive_a_setting_that_changes_memory():
    def key(**options):
        world = SimpleNamespace(size=1, card_names=lambda: ["H100"])
        engine = SimpleNamespace(
            world=world, zero_stage=None, options=LanguageModelOptions(train_type="full", **options)
        )
        return token_limit._describe_layout(engine, SimpleNamespace(pads_rows=lambda: False))

    assert key() == key(merge_lora=False, logging_steps=3) == '[["H100"], 1, null, null, null, false]'
    assert len({key(), key(use_liger_kernel=True), key(attn_impl="eager")}) == 3


def test_the_flows_layers_share_one_mask():
    model = Parts.open(AUDIO_GOLDEN / "v2/model").load_flow()
    masks = []

    def attend(_query, _key, value, mask, *_others):
        masks.append(mask)
        return value

    with torch.autocast("cpu", torch.bfloat16), mock.patch("torch.nn.functional.scaled_dot_product_attention", attend):
        rows = model.frame_rows([7, 3], [False, True])
        model.velocity(torch.zeros(20, 80), torch.zeros(20, 240), torch.zeros(2), rows)
    assert len(masks) > 1 and all(mask is masks[0] for mask in masks)
    assert masks[0].dtype == torch.bfloat16 and masks[0].stride(-2) % 8 == 0  # or the kernel would make its own


def test_a_decoders_arithmetic_equals_torchs_count():
    source = CosyVoiceFolder.new(128, 2, 4, codes=500)
    model = source.build_model()
    batch = pack([lay_out(range(text), range(3 * text), False, source.config) for text in (30, 7)])
    with FlopCounterMode(display=False) as counter:
        compute_loss(model, batch, smoothing=0)["loss"].backward()
    products = sum(flops for name, flops in counter.get_flop_counts()["Global"].items() if "mm" in str(name))
    attention = sum(3 * 2 * 2 * 128 * 2 * length * (length + 1) / 2 for length in batch["lengths"])
    assert model.count_flops()(batch) == pytest.approx(products + attention, rel=0.001)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_cards_are_told_apart(name, tflops):
    assert mfu.peak_flops_of(name) == (tflops and tflops * 1e12)


@pytest.mark.parametrize(
    ("deepspeed", "gpu", "host"),
    [
        (None, 18, 0),
        ("zero1", 2 + 4 + 12 / 8, 0),
        ("zero2", 2 + 16 / 8, 0),
        ("zero2_offload", 2, 16 / 2),
        ("zero3", 18 / 8, 0),
        ("zero3_offload", 0, 18 / 2),
    ],
)
def test_the_estimate_follows_zeros_bytes_per_parameter(deepspeed, gpu, host):
    needs = estimate(ModelSize(1, 0), TrainingOptions(precision="bf16"), load_deepspeed_config(deepspeed), 8, 4)
    assert (needs.per_gpu, needs.per_host, needs.snapshot_per_host, needs.checkpoint) == (gpu, host, 6, 12)


def test_prepare_only_tells_the_size_of_a_real_checkpoint(tmp_path):
    prepared = run(COSYVOICE, tmp_path / "prepared", prepare_only=True, deepspeed="zero3", **SPEECH)
    trained = run(COSYVOICE, tmp_path / "trained", max_steps=1, **SPEECH)
    size = sum(path.stat().st_size for path in trained.path.glob("checkpoint-1/*"))
    assert f"A checkpoint takes {size / 1e6:.1f} MB" in prepared.console
    assert "ZeRO-3" in prepared.console and "per GPU" in prepared.console


@pytest.mark.parametrize(
    ("device", "given", "cores", "expected"),
    [("cuda", None, 64, 4), ("cuda", None, 24, 2), ("cuda", None, 4, 0), ("cpu", None, 64, 0), ("cuda", 0, 64, 0)],
)
def test_workers_take_the_spare_cores_beside_a_gpu(device, given, cores, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(loader, "usable_cores", lambda: cores)
    assert loader.count_workers(TrainingOptions(dataloader_num_workers=given), torch.device(device)) == expected
