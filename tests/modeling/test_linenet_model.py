"""Targets, decoding, pooling, losses and metrics, against L-CNN's numbers and plain formulas."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from data_prep.linenet.collator import Collator
from data_prep.linenet.drawing import without_overlaps
from data_prep.linenet.targets import clipped, hard_negatives, make_targets
from modeling.image_backbone import BackboneConfig
from modeling.linenet import verifier
from modeling.linenet.boxes import segment_boxes
from modeling.linenet.config import Detection, LineNetConfig, Sampling
from modeling.linenet.maps import Maps, all_pairs, points_along
from modeling.linenet.metrics import average_precisions, match_junctions, match_segments
from modeling.linenet.model import LineNet
from modeling.linenet.sampler import sample_batch
from modeling.linenet.truths import pad_truths
from scripts.train_linenet import compute_loss
from tests.launching import ROOT

GOLDEN = ROOT / "tests/golden/lcnn"
SQUARE = np.array([[0.2, 0.2, 0.8, 0.2], [0.8, 0.2, 0.8, 0.8], [0.8, 0.8, 0.2, 0.8], [0.2, 0.8, 0.2, 0.2]]).reshape(
    4, 2, 2
)


def sample_candidates(maps, truth, config):
    """Does `sample_batch` for one image. Gives its real candidates, and which of them are true."""
    sample = sample_batch(maps.junctions[None], maps.offsets[None], maps.lines[None], pad_truths([truth]), config)
    return sample.segments[sample.is_real], sample.is_true[sample.is_real]


def shares(record, key="lines"):
    return np.reshape(record[key], (-1, 2, 2)) / [record["width"], record["height"]]


def tiny(**changes):
    return LineNetConfig(BackboneConfig("resnet_tiny", 8, 2), 90, 61, dim_loi=4, dim_fc=8, **changes)


def collated(config, *segments):
    generator = np.random.default_rng(0)
    rows = [{"pixels": generator.integers(0, 256, (61, 90, 3), np.uint8), "segments": own} for own in segments]
    return Collator(config, [])(rows, [generator] * len(rows))


def perfect_maps(targets):
    return Maps(*map(torch.from_numpy, (targets.junction_map, targets.offsets, targets.line_map)))


def test_targets_equal_upstreams():
    ours = make_targets(clipped(shares(json.loads((GOLDEN / "record.json").read_text()))), (128, 128), (128, 128))
    theirs = np.load(GOLDEN / "targets.npz")
    assert (ours.junction_map == theirs["jmap"][0]).all() and (ours.edges == theirs["Lpos"]).all()
    np.testing.assert_allclose(ours.junctions[:, ::-1], theirs["junc"][:, :2], atol=1e-4, rtol=0)
    np.testing.assert_allclose(ours.offsets[::-1], theirs["joff"][0], atol=1e-4, rtol=0)
    np.testing.assert_allclose(ours.line_map, theirs["lmap"], atol=1e-5, rtol=0)


def test_the_worked_target_from_whole_numbers():
    targets = make_targets(shares({"lines": [[101, 50, 300, 50]], "width": 640, "height": 480}), (128, 128), (128, 128))
    assert targets.junction_map[13, 20] == 1 and targets.offsets[:, 13, 20] == pytest.approx([-0.3, -1 / 6])


def test_sap_equals_upstreams():
    golden = json.loads((GOLDEN / "sap.json").read_text())
    matches = [
        match_segments(shares(own, "pred_lines"), np.array(own["pred_scores"]), shares(own)) for own in golden["images"]
    ]
    assert sum(own.hits.sum(1) for own in matches).tolist() == [*golden["expected"]["hits"].values()]
    assert average_precisions(matches) == pytest.approx([golden["expected"][f"sAP{n}"] for n in (5, 10, 15)], abs=1e-4)


def test_the_worked_metrics():
    truth = np.reshape([10, 10, 10, 50, 20, 20, 60, 20, 70, 70, 100, 100], (3, 2, 2)) / 128
    found = np.reshape([10, 51, 11, 10, 10, 10, 10, 49, 22, 20, 60, 21, 72, 72, 102, 100, 0, 0, 5, 5], (5, 2, 2)) / 128
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.5])
    assert average_precisions([match_segments(found, scores, truth)]) == pytest.approx([33.33, 55.56, 83.33], abs=0.01)
    points, ends = np.array([[10.3, 10], [40, 40], [20, 21.5]]) / 128, np.array([[[10, 10], [20, 20]]]) / 128
    assert average_precisions([match_junctions(points, scores[:3], ends)]) == pytest.approx([50, 50, 83.33], abs=0.01)
    assert average_precisions([match_segments(found, scores, truth[:0])]) == [0, 0, 0]
    assert average_precisions([match_segments(found[:0], scores[:0], truth)]) == [0, 0, 0]


def test_encoding_then_decoding_returns_the_junctions_on_a_grid_that_is_not_square():
    config, segments = tiny(), np.concatenate([SQUARE, [[[0, 1], [1, 0.013]]]])
    found = perfect_maps(make_targets(segments, config.extent, config.grid)).peaks(300).points.numpy() / config.extent
    distances = np.linalg.norm(found[:, None] - np.unique(segments.reshape(-1, 2), axis=0), axis=2)
    assert distances.shape == (6, 6) and distances.min(0).max() < 1e-4


def test_junction_map_damps_a_cell_beside_a_better_one():
    maps = Maps(torch.tensor([[0.9, 0.5, 0, 0.3, 0.3, 0, 0.005]]), torch.zeros(2, 1, 7), torch.zeros(1, 7))
    assert maps.junction_candidates().scores.tolist() == pytest.approx([0.9, 0.3, 0.18, 0.18])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    arrays(
        float, st.tuples(st.integers(0, 6), st.just(2), st.just(2)), elements=st.sampled_from([-1, 0, 0.3, 0.7, 1, 2.5])
    )
)
def test_any_segments_are_cut_to_the_image_and_give_targets(segments):
    for segment in segments:
        probes = segment[0] + np.linspace(0, 1, 2001)[:, None] * (segment[1] - segment[0])
        inside = ((probes >= 0) & (probes <= 1)).all(1).mean() * np.linalg.norm(segment[1] - segment[0])
        assert np.linalg.norm(np.diff(clipped(segment[None]), axis=1)) == pytest.approx(inside, abs=0.01)
    batch = collated(tiny(), segments)
    assert (
        batch["offsets"].abs().max() <= 0.5
        and (segment_boxes(batch["truths"][0]["segments"]).view(-1, 2, 2).diff(dim=1) >= 2).all()
    )


def test_the_hardest_negative_runs_along_true_lines():
    targets = make_targets(np.reshape([1, 5, 5, 5, 5, 5, 9, 5, 2, 1, 7, 1], (3, 2, 2)) / 10, (64, 64), (64, 64))
    negatives = hard_negatives(targets, np.random.default_rng(0)).tolist()
    assert negatives[0] == [0, 2] and len(negatives) == 10 - 3 and [0, 1] not in negatives


def test_pooling_is_bilinear_up_to_the_border():
    features, segments = torch.randn(2, 5, 9, 3), torch.rand(20, 2, 2) * torch.tensor([9, 5])
    segments[0] = torch.tensor([[9.0, 0], [9, 5]])
    grid = points_along(segments, 32) / torch.tensor([4.5, 2.5]) - 1
    plain = torch.nn.functional.grid_sample(features[1:].permute(0, 3, 1, 2), grid[None], "bilinear", "border", False)
    pooled = verifier.pool_lines(features, segments, torch.ones(20, dtype=torch.long), 32, 8)
    torch.testing.assert_close(pooled, torch.nn.functional.max_pool1d(plain[0], 4).permute(1, 2, 0))


def test_the_worked_losses_of_zero_logits():
    model, batch = LineNet(tiny()), collated(tiny(), SQUARE)
    for parameter in model.parameters():
        parameter.data.zero_()
    sums = {name: value.item() for name, value in compute_loss(model, batch).items()}
    assert sums.pop("joff_loss") == pytest.approx(batch["offsets"].abs().sum() / 4)
    assert sums == pytest.approx(dict.fromkeys(("jmap_loss", "lmap_loss", "lpos_loss", "lneg_loss"), math.log(2)))


def test_each_image_is_normalised_alone():
    model, batch = LineNet(tiny()), collated(tiny(), SQUARE, SQUARE[:0], SQUARE[:1])
    alone = [
        compute_loss(model, {name: batch[name][index : index + 1] for name in batch.keys() - {"counts"}})
        for index in range(3)
    ]
    assert alone[1]["lpos_loss"] == alone[1]["joff_loss"] == 0
    for name, value in compute_loss(model, batch).items():
        torch.testing.assert_close(value, sum(own[name] for own in alone))


def test_the_samplers_keep_their_sizes_and_label_by_the_truth():
    config = tiny(sampling=Sampling(n_stc_posl=3, n_stc_negl=1, n_dyn_posl=2, n_dyn_negl=1, n_dyn_othr=0))
    maps = perfect_maps(make_targets(SQUARE, config.extent, config.grid))
    candidates, is_true = sample_candidates(maps, collated(config, SQUARE)["truths"][0], config)
    assert is_true[:4].tolist() == [True, True, True, False] and sorted(is_true[4:].tolist()) == [False, True, True]
    assert (is_true == (candidates.diff(dim=1).abs().amin((1, 2)) < 1e-4)).all()  # sides, not diagonals


def test_a_batch_samples_each_image_as_if_alone_even_where_scores_tie():
    config = tiny(sampling=Sampling(n_stc_posl=3, n_stc_negl=2, n_dyn_posl=4, n_dyn_negl=3, n_dyn_othr=6))
    generator = torch.Generator().manual_seed(0)
    segments = [torch.rand(count, 2, 2, generator=generator).double().numpy() for count in (3, 0, 25, 8)]
    batch = collated(config, *segments)
    junction_maps = (batch["junction_maps"] + 0.5) * (torch.rand(4, *config.grid, generator=generator) < 0.8)
    maps = (junction_maps, batch["offsets"], batch["line_maps"].round())
    together = sample_batch(*maps, pad_truths(batch["truths"]), config)
    assert together.is_real[2].all() and not together.is_real[1].all()
    for index, truth in enumerate(batch["truths"]):
        candidates, is_true = sample_candidates(Maps(*(part[index] for part in maps)), truth, config)
        assert torch.equal(together.segments[index, together.is_real[index]], candidates)
        assert torch.equal(together.is_true[index, together.is_real[index]], is_true)
        ends = torch.cat([truth["segments"], truth["segments"].flip(1)])
        assert torch.equal(is_true, ((candidates[:, None] - ends).norm(dim=3) < 1.5).all(2).any(1))
        dynamic = candidates[len(truth["static"]) :]
        assert len(dynamic.unique(dim=0)) == len(dynamic)


def test_pruning_keeps_the_true_pairs():
    maps = perfect_maps(targets := make_targets(SQUARE, (40, 30), (30, 40)))
    pairs = all_pairs(junctions := maps.peaks(300))
    best = junctions.points[pairs[maps.support(junctions, pairs).topk(4).indices]].numpy() / (40, 30)
    assert len(pairs) > len(targets.edges) and match_segments(best, np.ones(4), SQUARE).hits.all()


@torch.no_grad()
def test_chunks_and_pruning_do_not_change_a_score(monkeypatch):
    model = LineNet(tiny(detection=Detection(verified_pairs=0, eval_junc_thres=0)))
    prediction = model(collated(tiny(), SQUARE, SQUARE)["images"])
    whole = model.detect(prediction)[1]
    monkeypatch.setattr(verifier, "CHUNK", 7)
    model.config.detection.verified_pairs = 20
    pruned, scores = (
        model.detect(prediction)[1],
        dict(zip(map(tuple, whole.pairs.tolist()), whole.scores.tolist(), strict=True)),
    )
    assert len(scores) > len(pruned.pairs) == 20
    assert pruned.scores.tolist() == pytest.approx([scores[first, second] for first, second in pruned.pairs.tolist()])


def test_overlaps_are_dropped_or_trimmed():
    spans = [(20, 50), (45, 25), (40, 70), (80, 90), (10, 100)]
    segments = np.array([[[start, 5], [stop, 5]] for start, stop in spans] + [[[20, 30], [50, 30]]], dtype=float)
    assert without_overlaps(segments, (100, 100))[..., 0].tolist() == [
        [20, 50],
        [50, 70],
        [80, 90],
        [10, 100],
        [20, 50],
    ]
