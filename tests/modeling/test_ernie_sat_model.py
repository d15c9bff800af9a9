"""The ERNIE-SAT network, its features and masks, against upstream's numbers and plain formulas."""

import math
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from benchmarks.peers.plain_forms import legacy_shift
from data_prep.ernie_sat.masking import Masking, span_mask
from modeling.bins import Bins
from modeling.ernie_sat.config import ErnieSatConfig, Features
from modeling.ernie_sat.conformer import shift_sources
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.model import ErnieSat, MaskedUtterance, pack
from modeling.ernie_sat.sequences import Convolution, Sequences
from scripts.train_ernie_sat import compute_loss
from tests.launching import ROOT
from trainyard.errors import UserError

GOLDEN = ROOT / "tests/golden/ernie_sat"


def upstreams_batch(stored):
    rows, frames, phones = *stored["speech"].shape[:2], stored["text"].shape[1]
    return {
        "frame_counts": [frames] * rows,
        "phone_counts": [phones] * rows,
        "speech": stored["speech"].flatten(0, 1),
        "phones": stored["text"].flatten(),
        "masked_frames": stored["masked_pos"].flatten().bool(),
        "masked_phones": torch.zeros(rows * phones, dtype=torch.bool),
        "scored_phones": torch.zeros(0, dtype=torch.long),
        "frame_segments": stored["speech_seg_pos"].flatten(),
        "phone_segments": stored["text_seg_pos"].flatten(),
        "visible": torch.cat([stored["speech_mask"], stored["text_mask"]], dim=2).flatten().bool(),
    }


def utterance(phones, seed, hidden=()):
    generator = torch.Generator().manual_seed(seed)
    durations = torch.randint(1, 6, (phones,), generator=generator)
    speech = torch.randn(int(durations.sum()), 80, generator=generator)
    hidden_phones = torch.tensor([index in hidden for index in range(phones)])
    return MaskedUtterance(speech, torch.arange(phones) + 2, durations, speech[:, 0] > 0, hidden_phones)


def losses(model, *utterances):
    batch = pack(utterances)
    return compute_loss(model, {**batch, "scored_phones": batch["masked_phones"].nonzero()[:, 0]})


@pytest.fixture
def dual():
    return ErnieSatFolder.open(GOLDEN / "mlm_dual").build_model().eval()


@pytest.mark.parametrize("variant", ["mlm", "mlm_dual"])
def test_outputs_and_loss_are_upstreams(variant):
    model = ErnieSatFolder.open(GOLDEN / variant / "snapshot_iter_8.pdz").build_model().eval()
    stored = load_file(GOLDEN / variant / "batch.safetensors")
    batch = upstreams_batch(stored)
    (before, after), phone_states = model(batch)
    ours = {"before_outs": before, "after_outs": after}
    if variant == "mlm_dual":
        ours["text_outs"] = model.text_sfc(phone_states)
    for name, values in ours.items():
        torch.testing.assert_close(values, stored[name].flatten(0, 1), atol=2e-4, rtol=0)
    loss = compute_loss(model, batch)["mlm_loss"] / batch["masked_frames"].sum()
    assert loss.item() == pytest.approx(stored["mlm_loss"].item(), rel=1e-5)


def test_the_log_mel_is_upstreams():
    samples = torch.tensor(soundfile.read(GOLDEN / "tone.wav", dtype="float32")[0])
    np.testing.assert_allclose(Features().log_mel(samples), np.load(GOLDEN / "tone_logmel.npy"), atol=1e-4)


@pytest.mark.parametrize(("text_masking", "parameters"), [(False, 67_701_696), (True, 67_740_580)])
def test_the_published_size(text_masking, parameters):
    with torch.device("meta"):
        model = ErnieSat(ErnieSatConfig(text_masking=text_masking), 100)
    assert sum(tensor.numel() for tensor in model.parameters()) == parameters
    assert len(model.state_dict()) == 350 + 3 * text_masking


def test_the_shift():
    assert legacy_shift(torch.arange(1, 10).view(3, 3)).tolist() == [[3, 0, 4], [5, 6, 0], [7, 8, 9]]


def test_the_shift_in_bins_is_each_sequences_own():
    lengths = [3, 8, 1, 4, 2]
    bins, scores = Bins.of(lengths, torch.device("cpu")), torch.randn(3, 8, 8)
    shifted = scores.flatten(1).gather(1, shift_sources(bins)).view_as(scores) * (1 - torch.ones(7).diag(1))
    for slots in bins.slots.split(lengths):
        index, start = divmod(int(slots[0]), 8)
        span = slice(start, start + len(slots))
        assert torch.equal(shifted[index, span, span], legacy_shift(scores[index, span, span]))


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 6, 1), (6, 4, 1), (4, 4, 4)])
def test_a_convolution_equals_conv1d_on_each_sequence(inputs, outputs, groups):
    lengths, convolution = [9, 1, 2, 14], Convolution(inputs, outputs, 5, groups)
    torch.nn.init.normal_(convolution.bias)
    values = torch.randn(sum(lengths), inputs, requires_grad=True)
    weights = [*convolution.parameters()]
    alone = [torch.conv1d(part.T, *weights, padding=2, groups=groups).T for part in values.split(lengths)]
    results = convolution(values, Sequences(lengths, values.device)), torch.cat(alone)
    gradients = [torch.autograd.grad(result.square().sum(), [values, *weights]) for result in results]
    torch.testing.assert_close(*zip(results, gradients, strict=True), atol=1e-4, rtol=1e-4)


def test_an_utterance_does_not_depend_on_its_batch(dual):
    utterances = [utterance(size, seed) for seed, size in enumerate((9, 1, 20))]
    alone = torch.cat([dual(pack([each]))[0][-1] for each in utterances])
    torch.testing.assert_close(dual(pack(utterances))[0][-1], alone, atol=1e-4, rtol=0)


def test_hidden_phones_are_hidden_and_only_they_are_scored(dual):
    masked = utterance(12, 0, hidden=(1, 7))
    sums = losses(dual, masked)
    logits = dual.text_sfc(dual(pack([masked]))[1]).log_softmax(1)
    assert sums["text_mlm_loss"].item() == pytest.approx(-(logits[1, 3] + logits[7, 9]).item(), rel=1e-5)
    assert sums["text_mlm_loss"] != losses(dual, utterance(12, 0, hidden=(2, 7)))["text_mlm_loss"]
    assert (
        losses(dual, replace(masked, phones=masked.phones.index_fill(0, torch.tensor(1), 15)))["mlm_loss"]
        == sums["mlm_loss"]
    )
    assert losses(dual, utterance(12, 0))["text_mlm_loss"] == 0
    sums["text_mlm_loss"].backward()
    assert dual.encoder.text_masking_layer.mask_feature.grad.norm() > 0


def test_recomputing_changes_neither_gradients_nor_statistics():
    results = []
    for recompute in (False, True):
        model = ErnieSatFolder.open(GOLDEN / "mlm").build_model().train()
        if recompute:
            model.recompute_blocks()
        torch.manual_seed(0)
        losses(model, utterance(9, 0))["mlm_loss"].backward()
        results.append([*(parameter.grad for parameter in model.parameters()), *model.buffers()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("rate", "mean_span"), [(0.8, 8), (0.9, 8), (0.8, 3)])
def test_masks_of_every_length(rate, mean_span):
    generator = np.random.default_rng(0)
    for length in range(1, 500):
        durations = generator.integers(1, 4, length)
        frames, hidden = Masking(rate, mean_span, text=True).draw(durations, generator)
        unheard = frames[durations.cumsum() - 1]
        assert (frames == unheard.repeat(durations)).all() and not (unheard & hidden).any()
        if length == 1:
            assert not frames.any() and not hidden.any()
            continue
        count = min(max(round(length * rate), 1), length - 1)
        assert (unheard.sum(), unheard[0], unheard[-1]) == (count, False, True)
        assert (unheard[1:] & ~unheard[:-1]).sum() == min(max(1, round(count / mean_span)), length - count)
        assert hidden.sum() == min(math.ceil(length * (1 - rate) * 0.5), length - count)


def test_every_split_is_as_likely():
    generator = np.random.default_rng(0)
    _, counts = np.unique([span_mask(20, 0.8, 8, generator) for _ in range(4500)], axis=0, return_counts=True)
    assert len(counts) == 15 * 3 and 60 < counts.min() <= counts.max() < 140


def test_the_special_masks():
    generator, durations = np.random.default_rng(0), np.array([100, 100])
    assert Masking(1, 8).draw(durations, generator)[0].all()
    by_frame = Masking(0.8, 0).draw(durations, generator)[0]
    assert by_frame.sum() == 160 and (by_frame[1:] & ~by_frame[:-1]).sum() == 3


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_bare_state_dict_loads_and_code_does_not(protocol, dual, tmp_path):
    folder = shutil.copytree(GOLDEN / "mlm_dual", tmp_path / "model")
    snapshot = pickle.loads((folder / "snapshot_iter_8.pdz").read_bytes())
    bare = {name: pair[1] for name, pair in snapshot["main_params"].items()} | {"StructuredToParameterName@@": {}}
    (folder / "bare.pdparams").write_bytes(pickle.dumps(bare, protocol))
    torch.testing.assert_close(
        ErnieSatFolder.open(folder / "bare.pdparams").build_model().state_dict(), dual.state_dict()
    )
    (folder / "bare.pdparams").write_bytes(pickle.dumps({"a": Harmful(tmp_path / "made")}, protocol))
    with pytest.raises(UserError, match="mkdir"):
        ErnieSatFolder.open(folder / "bare.pdparams").build_model()
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("enc_num_blocks: 2", "enc_num_blocks: 3", "do not fit"), ("type: legacy_rel_pos", "type: abs_pos", "abs_pos")],
)
def test_a_config_that_does_not_fit_is_named(old, new, message, tmp_path):
    config = shutil.copytree(GOLDEN / "mlm", tmp_path / "model") / "default.yaml"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        ErnieSatFolder.open(config.parent).build_model()


def test_new_phones_leave_the_known_ones_alone(dual):
    source = ErnieSatFolder.open(GOLDEN / "mlm_dual")
    assert source.add_phones(["B", "ʃ"]) == ["ʃ"] and source.phones[-2:] == ["ʃ", "<eos>"]
    grown, batch = source.build_model().eval(), pack([utterance(9, 0)])
    assert torch.equal(grown(batch)[0][-1], dual(batch)[0][-1])
    assert grown.encoder.text_embed[0].weight[-2:].any(1).tolist() == [True, False]
