"""The comparison of a fast path with its plain twin, and the plain twins themselves."""

import pytest
import torch
from torch import nn

from modeling import chunked_head
from modeling.token_scores import score_tokens
from training.engines.plain_attention import plain_attention
from trainyard import fast_paths
from trainyard.comparing import compare

PATH = fast_paths.COMPILED_BLOCKS
pytestmark = pytest.mark.usefixtures("own_switches")


def objection_to(fast, plain, *inputs, **parameters):
    with fast_paths.examining(PATH):
        compare(PATH, fast, plain, *inputs, parameters=parameters)
    assert fast_paths.is_on(PATH) == (PATH not in fast_paths.faults)
    return fast_paths.faults.get(PATH)


@pytest.mark.parametrize("seed", range(50))
def test_where_a_layer_magnifies_rounding_that_is_no_fault_but_a_doubled_gradient_is(seed):
    """ReLUs flip, and the bias before the norm has a gradient of pure rounding."""
    torch.manual_seed(seed)
    block = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.ReLU())

    def in_fp32(images):
        with torch.autocast("cpu", enabled=False):
            return block(images)

    def doubled(images):
        result = in_fp32(images)
        return 2 * result - result.detach()

    images = torch.randn(2, 8, 12, 12, requires_grad=True)
    weights = dict(block.named_parameters())
    with torch.autocast("cpu", torch.bfloat16):
        assert objection_to(in_fp32, block, images, **weights) is None
        assert PATH in fast_paths.passed
        assert "the gradient of" in objection_to(doubled, block, images, **weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_weights_gradient_that_is_a_tenth_too_large_is_found(dtype):
    torch.manual_seed(0)
    weight = torch.randn(400, 300, dtype=dtype, requires_grad=True)
    hidden = torch.randn(5, 400, dtype=dtype)

    def skewed(hidden):
        return hidden @ (weight.detach() + 1.1 * (weight - weight.detach()))

    assert "the gradient of weight differs" in objection_to(
        skewed, lambda hidden: hidden @ weight, hidden, weight=weight
    )


def test_nan_is_a_fault_of_the_path_only_if_the_plain_path_has_none():
    assert objection_to(torch.log, torch.log, -torch.ones(3)) is None and PATH not in fast_paths.passed
    assert "not finite" in objection_to(torch.log, torch.abs, -torch.ones(3))


@pytest.mark.parametrize("mask", [None, "causal", "bool", "bias"])
def test_plain_attention_in_pieces_is_torchs(mask):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 300, 8, requires_grad=True) for heads in (4, 2, 2)]
    masks = {"bool": torch.rand(2, 1, 1, 300) < 0.5, "bias": torch.randn(2, 4, 300, 300)}
    settings = {"is_causal": mask == "causal", "scale": 0.2, "enable_gqa": True}
    ours = plain_attention(*inputs, masks.get(mask), **settings)
    theirs = nn.functional.scaled_dot_product_attention(*inputs, masks.get(mask), **settings)
    results = ([each, *torch.autograd.grad(each.square().sum(), inputs)] for each in (ours, theirs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_plain_loss_in_pieces_is_the_formula(monkeypatch):
    monkeypatch.setattr(chunked_head, "LOGITS_PER_CHUNK", 160)
    torch.manual_seed(0)
    hidden, head, targets = torch.randn(11, 6, requires_grad=True), nn.Linear(6, 13), torch.randint(13, (11,))
    with fast_paths.paused(fast_paths.CHUNKED_LOSS):
        scores = score_tokens(
            hidden, *head.parameters(), targets, shape=chunked_head.LogitShape(0.5, 2), with_means=True
        )
    log_probs = (2 * torch.tanh(head(hidden) / 4)).log_softmax(1)
    losses = (
        scores.log_probs.sum() + scores.mean_log_probs.sum(),
        log_probs[range(11), targets].sum() + log_probs.mean(1).sum(),
    )
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, [hidden, *head.parameters()])] for loss in losses))
