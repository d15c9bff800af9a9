"""Any expression over the token scores has the plain formula's value and gradient."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from modeling import chunked_head
from modeling.chunked_head import LogitShape
from modeling.token_scores import PlainSumGuess, TokenScores, label_smoothing_loss, score_logits, score_tokens

TARGETS, WIDTH, CLASSES = 11, 6, 13
TOKEN_WEIGHTS = torch.linspace(-1, 2, TARGETS)
LOSSES = {
    "cross-entropy": lambda scores: -0.3 * scores.log_probs.sum(),
    "token weights": lambda scores: -(TOKEN_WEIGHTS * scores.log_probs).sum(),
    "focal": lambda scores: -((1 - scores.log_probs.exp()).square() * scores.log_probs).sum(),
    "z-loss": lambda scores: -scores.log_probs.sum() + 0.1 * scores.log_normalizers.square().sum(),
    "z-loss alone": lambda scores: scores.log_normalizers.square().sum(),
    "smoothing": lambda scores: label_smoothing_loss(scores, 0.2, CLASSES).sum(),
}


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setattr(chunked_head, "LOGITS_PER_CHUNK", 4 * CLASSES)
    torch.manual_seed(0)
    hidden = torch.randn(TARGETS, WIDTH, requires_grad=True)
    return hidden, torch.nn.Linear(WIDTH, CLASSES), torch.randint(CLASSES, (TARGETS,))


def plain_scores(logits, targets):
    log_probs = logits.log_softmax(1)
    hits = logits.argmax(1) == targets
    return TokenScores(log_probs[range(len(targets)), targets], logits.logsumexp(1), log_probs.mean(1), hits)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("head_trains", [True, False])
@pytest.mark.parametrize("guesses", [True, False])
def test_a_loss_has_the_plain_gradient(name, head_trains, guesses, inputs):
    hidden, head, targets = inputs
    head.requires_grad_(head_trains)
    trained = [hidden, *head.parameters()] if head_trains else [hidden]
    settings = {"shape": LogitShape(0.5, 2.0).at_temperature(0.7), "guess": PlainSumGuess() if guesses else None}

    def results(scores):
        loss = LOSSES[name](scores)
        return [loss, scores.hits, *torch.autograd.grad(loss, trained)]

    def logits():
        return 2 * torch.tanh(0.5 * head(hidden) / 2) / 0.7

    expected = results(plain_scores(logits(), targets))
    for _ in range(2):  # The second pass knows whether the guess was right.
        scores = score_tokens(hidden, head.weight, head.bias, targets, with_means=True, **settings)
        torch.testing.assert_close(results(scores), expected)
    torch.testing.assert_close(results(score_logits(logits(), targets, with_means=True)), expected)


def test_label_smoothing_is_the_kl_from_the_smoothed_target(inputs):
    hidden, head, targets = inputs
    smoothed = torch.full((TARGETS, CLASSES), 0.2 / (CLASSES - 1)).scatter(1, targets[:, None], 0.8)
    expected = torch.nn.functional.kl_div(head(hidden).log_softmax(1), smoothed, reduction="none").sum(1)
    scores = score_tokens(hidden, head.weight, head.bias, targets, with_means=True)
    torch.testing.assert_close(label_smoothing_loss(scores, 0.2, CLASSES), expected)


@pytest.mark.parametrize(
    ("name", "head_trains", "products"),
    [("cross-entropy", True, [3, 3]), ("token weights", False, [2, 2]), ("z-loss", True, [6, 4])],
)
def test_logits_are_computed_twice_only_for_a_loss_that_needs_it(name, head_trains, products, inputs):
    hidden, head, targets = inputs
    head.requires_grad_(head_trains)
    guess = PlainSumGuess()
    counted = []
    for _ in products:
        with FlopCounterMode(display=False) as counter:
            LOSSES[name](score_tokens(hidden, head.weight, head.bias, targets, guess=guess)).backward()
        counted.append(counter.get_total_flops() / (2 * TARGETS * WIDTH * CLASSES))
    assert counted == products


def test_a_batch_without_targets_gives_zero_gradients(inputs):
    hidden, head, targets = inputs
    scores = score_tokens(hidden[:0], head.weight, head.bias, targets[:0], guess=PlainSumGuess())
    (-scores.log_probs.sum()).backward()
    assert not head.weight.grad.any() and not hidden.grad.any()
