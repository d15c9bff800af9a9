"""The network against plain forms of it, and the worked examples."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18
from torchvision.models.swin_transformer import ShiftedWindowAttention, SwinTransformerBlock
from torchvision.ops import roi_align

from data_prep.graphdoc.collator import Collator
from data_prep.pictures import images
from modeling.graphdoc.config import FRAME, TERMS, GraphDocConfig
from modeling.graphdoc.graph import Edges, PageInputs, pack
from modeling.graphdoc.heads import GraphDoc
from modeling.graphdoc.layers import BoxKeys, Graph, GraphAttention, PageAttention
from modeling.graphdoc.losses import regression_loss, standardised_by_page
from modeling.graphdoc.metrics import entity_scores
from modeling.graphdoc.sentences import NGRAMS, SentenceEncoder
from modeling.image_backbone import BackboneConfig, ImageBackbone
from modeling.window_attention import SwinBlock, WindowAttention
from scripts.train_graphdoc import pretraining_loss
from tests.tiny_llms import save_model
from trainyard.errors import UserError

K = 5


def tiny(backbone=None, **changes):
    settings = {"task": "label", "classes": ["a", "b", "c"], "image_size": 64, **changes}
    backbone = backbone and BackboneConfig(backbone, 8, stages=2)
    return GraphDocConfig([NGRAMS], 12, 16, 2, 2, 32, K, dropout=0.0, backbone=backbone, **settings)


def page(regions, seed=0, step=1):
    torch.manual_seed(seed)
    boxes = (torch.randint(0, FRAME // step + 1, (regions, 2, 2)) * step).sort(1).values.flatten(1)
    return PageInputs(boxes, torch.randn(regions, 12), torch.randint(0, 256, (64, 64, 3), dtype=torch.uint8))


def test_gathered_attention_equals_dense_masked_attention():
    pages, config = [page(9), page(2, 1)], tiny()
    batch, attention, box_keys = pack(pages, K), GraphAttention(config), BoxKeys(config)()
    boxes, starts, states = batch["boxes"], batch["global_nodes"], torch.randn(13, 16, requires_grad=True)
    edges = Edges.of(boxes, batch["near"], boxes), Edges.of(boxes[starts], batch["whole"], boxes)
    gathered = attention(states, Graph(batch["sizes"], starts, *edges), box_keys)

    allowed = torch.zeros(13, 13, dtype=torch.bool)
    for start, own in zip(starts.tolist(), pages, strict=True):
        nodes, centres = slice(start, start + len(own.boxes) + 1), (own.boxes[:, :2] + own.boxes[:, 2:]) / 2
        allowed[start, nodes] = allowed[nodes, start] = True
        for region, nearest in enumerate(torch.cdist(centres, centres).argsort(1)[:, : K - 1]):
            allowed[start + 1 + region, start + 1 + nearest] = True
    angles = (boxes[:, None] - boxes)[..., None] * 10000 ** (-torch.arange(12) / 11)
    edge_keys = torch.einsum("ijr,hdr->ijhd", torch.cat([angles.sin(), angles.cos()], -1).flatten(2), box_keys)
    query, key, value = attention.project(states)
    second = attention.box_query(query.flatten(1)).view_as(query)
    scores = (torch.einsum("ihd,jhd->hij", query, key) + torch.einsum("ihd,ijhd->hij", second, edge_keys)) / math.sqrt(
        8
    )
    dense = torch.einsum("hij,jhd->ihd", scores.masked_fill(~allowed, -math.inf).softmax(2), value).flatten(1)

    torch.testing.assert_close(gathered, dense, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(result.square().sum(), states)[0] for result in (gathered, dense)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", [None, "resnet_tiny", "swin_t"])
def test_a_page_alone_equals_the_page_in_a_batch(backbone):
    model, pages = GraphDoc(tiny(backbone)), [page(size, size) for size in (3, 40, 1, 0)]
    alone = torch.cat([model(pack([own], K)) for own in pages])
    torch.testing.assert_close(model(pack(pages, K)), alone, atol=1e-4, rtol=1e-4)


def test_permuting_regions_permutes_outputs_even_with_tied_distances():
    model, own, order = GraphDoc(tiny("resnet_tiny")), page(30, step=256), torch.randperm(30)
    shuffled = PageInputs(own.boxes[order], own.sentences[order], own.image)
    torch.testing.assert_close(model(pack([shuffled], K))[1:], model(pack([own], K))[1:][order], atol=1e-4, rtol=1e-4)


def test_the_graph_grows_with_regions_times_k_and_the_global_node_reads_all():
    batch = pack([page(2000)], K)
    assert batch["near"].shape == (2001, K) and batch["whole"].tolist() == [[*range(2001)]]
    assert GraphDoc(tiny())(batch).isfinite().all()


def test_region_features_equal_roi_align_and_the_global_node_sees_the_whole_image():
    encoder, batch = GraphDoc(tiny("resnet_tiny")).encoder, pack([page(1), page(9, 1)], K)
    touched = (batch["boxes"] // 32).clamp_max(15) + torch.tensor([0, 0, 1, 1])
    assert touched[0].tolist() == [0, 0, 16, 16]
    plain = roi_align(
        encoder.backbone(batch["images"])[0], list(touched.float().split(batch["sizes"])), 1, aligned=True
    )
    torch.testing.assert_close(encoder.region_features(batch["images"], batch), plain.flatten(1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.parametrize("size", [(16, 9), (14, 5), (2, 2)])
def test_window_attention_equals_torchvisions(size, shift):
    ours, states = WindowAttention(12, [7, 7], [shift, shift], 3), torch.randn(2, *size, 12)
    torch.nn.init.normal_(ours.relative_position_bias_table)
    results = [forward(ours, states) for forward in (WindowAttention.forward, ShiftedWindowAttention.forward)]
    gradients = [torch.autograd.grad(result.square().sum(), [*ours.parameters()]) for result in results]
    torch.testing.assert_close(*zip(results, gradients, strict=True), atol=1e-4, rtol=1e-4)


def test_page_attention_in_bins_equals_attention_page_by_page():
    batch, attention = pack([page(size, size) for size in (3, 14, 0, 6)], K), PageAttention(tiny())
    boxes, starts, states = batch["boxes"], batch["global_nodes"], torch.randn(27, 16)
    edges = Edges.of(boxes, batch["near"], boxes), Edges.of(boxes[starts], batch["whole"], boxes)
    plain = []
    for of_page in states.split(batch["sizes"]):
        query, key, value = (part.transpose(0, 1) for part in attention.project(of_page))
        plain.append(((query @ key.mT / math.sqrt(8)).softmax(2) @ value).transpose(0, 1).flatten(1))
    torch.testing.assert_close(attention(states, Graph(batch["sizes"], starts, *edges)), torch.cat(plain))


def test_a_swin_block_equals_torchvisions_and_drops_whole_images():
    block = SwinBlock(12, 3, [7, 7], [3, 3], stochastic_depth_prob=0.5, attn_layer=WindowAttention).eval()
    states = torch.randn(1, 9, 8, 12)
    torch.testing.assert_close(block(states), SwinTransformerBlock.forward(block, states))
    torch.manual_seed(0)
    results = block.train()(states.expand(64, -1, -1, -1)).flatten(1)
    assert len(results[:, 0].round(decimals=3).unique()) == 4  # each of the two branches is kept or dropped
    assert (results == states.flatten()).all(1).any()


def test_the_worked_loss_and_f1():
    assert regression_loss(torch.tensor([[0.5, -0.5, 2.0, -2.0]]), torch.zeros(1, 4)) == 0.8125
    scores = entity_scores(zip(["q", "a", "other", "h"], ["q", "other", "q", "h"], strict=True))
    thirds = dict.fromkeys(("f1", "precision", "recall", "f1_q"), 2 / 3)
    assert scores == pytest.approx({**thirds, "f1_a": 0, "f1_h": 1})


def test_the_image_target_ignores_each_pages_offset_and_scale():
    pages = [torch.randn(size, 3) for size in (7, 4)]
    plain = torch.cat([torch.nn.functional.instance_norm(own.T[None])[0].T for own in pages] + [torch.zeros(1, 3)])
    drifted = torch.cat([2 * pages[0] + 9, pages[1] - 30, torch.ones(1, 3)])
    target = standardised_by_page(drifted, torch.tensor([0] * 7 + [1] * 4 + [2]), 3)
    torch.testing.assert_close(target, plain, atol=1e-2, rtol=0)


def pretraining_batch(own, probability):
    config = tiny("resnet_tiny", task="pretrain", terms=[*TERMS])
    row = {
        "boxes": own.boxes.numpy().astype("<i2").tobytes(),
        "sentences": own.sentences.numpy().astype("<f2").tobytes(),
        "image": images.encode(images.Image.fromarray(own.image.numpy())),
        "classes": ["b"],
    }
    return config, Collator(config, probability, probability)([row], [np.random.default_rng(0)])


def test_a_masked_region_shows_neither_its_text_nor_its_pixels():
    config, batch = pretraining_batch(own := page(1), probability=1)
    x1, y1, x2, y2 = (own.boxes[0] // 8).tolist()
    own.image[y1 : y2 + 1, x1 : x2 + 1], own.sentences = 0, -own.sentences
    model, (_, other) = GraphDoc(config), pretraining_batch(own, probability=1)
    assert batch["hidden_nodes"].tolist() == [1]
    assert torch.equal(model.encoder(batch)[0], model.encoder(other)[0])


def test_every_parameter_is_used_and_nothing_masked_is_no_nan():
    config, batch = pretraining_batch(page(20), probability=0.4)
    model = GraphDoc(config)
    sum(pretraining_loss(model, batch).values()).backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []
    sums = pretraining_loss(model, pretraining_batch(page(20), probability=0)[1])
    assert [sums[f"{term}_loss"] for term in ("mlm", "mvm", "lcl")] == [0, 0, 0]


def test_sentence_vectors_are_as_large_as_the_layout_and_independent(tmp_path):
    encoder = SentenceEncoder([NGRAMS, str(save_model(tmp_path, "llama"))])
    vectors = encoder(["Date:", "a much longer text than that", "Date:"]).float()
    assert vectors.square().mean(1).tolist() == pytest.approx([1, 1, 1], rel=1e-2)
    torch.testing.assert_close(encoder(["Date:"]).float()[0], vectors[2], atol=1e-2, rtol=0)
    assert encoder([""]).isfinite().all()


def test_imagenet_weights_give_torchvisions_features(tmp_path):
    theirs = resnet18().eval()
    for name, buffer in theirs.named_buffers():
        buffer.copy_(torch.rand(buffer.shape) + 0.5 if "running" in name else buffer)
    save_file(theirs.state_dict(), tmp_path / "weights.safetensors")
    ours, pixels = ImageBackbone(BackboneConfig("resnet18", 8, pretrained=True)), torch.randn(1, 3, 64, 48)
    ours.load_imagenet(tmp_path / "weights.safetensors")
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(pixels)
    torch.testing.assert_close(ours.body(pixels, False)[-1], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="not for this --backbone"):
        ImageBackbone(BackboneConfig("resnet34", 8, pretrained=True)).load_imagenet(tmp_path / "weights.safetensors")
