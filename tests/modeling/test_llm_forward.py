"""The fast forward pass against transformers' own padded one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llm_training.probe import choose_forward
from modeling import chunked_head, packed_attention
from modeling.llm.forward import Forward, pack
from tests.tiny_llms import WINDOW, make_model, make_tokenizer, padded_batch, uneven_chats

PACKABLE = ["llama", "qwen2", "mistral", "gemma2", "gpt2", "cohere", "phi", "mixtral"]


@pytest.fixture(scope="module")
def padded():
    return padded_batch(make_tokenizer(), uneven_chats()[:6])


def summed_loss(forward, model, batch):
    scores, router_loss = forward.score(model, batch)
    return -scores.log_probs.sum(), scores.hits.sum(), router_loss


def packed_form(padded):
    real = padded["attention_mask"].bool()
    rows = [
        (ids[mask].numpy(), (labels[mask] != -100).numpy())
        for ids, labels, mask in zip(padded["input_ids"], padded["labels"], real, strict=True)
    ]
    return pack(*zip(*rows, strict=True))


def fast_form(model):
    model = copy.deepcopy(model)
    forward, attention = choose_forward(model, None)
    model.set_attn_implementation(attention)
    return model, forward


def assert_same_loss_and_gradients(reference, model, forward, padded, router_weight=0.0):
    batch = packed_form(padded)
    assert batch["shared"], "the rows open alike"
    theirs = reference.eval()(**padded, **({"output_router_logits": True} if router_weight else {}))
    loss, hits, router_loss = summed_loss(forward, model, batch)
    ours = loss / len(batch["targets"]) + router_weight * router_loss / len(batch["tokens"])
    torch.testing.assert_close(ours, theirs.loss, rtol=1e-5, atol=0)
    assert hits == (theirs.logits[:, :-1].argmax(-1) == padded["labels"][:, 1:]).sum()
    gradients = (
        torch.autograd.grad(value, list(net.parameters())) for value, net in ((ours, model), (theirs.loss, reference))
    )
    for (name, _), mine, plain in zip(model.named_parameters(), *gradients, strict=True):
        assert torch.dist(mine, plain) <= 1e-4 * plain.norm() + 1e-7, name


@pytest.mark.parametrize("architecture", PACKABLE)
def test_packed_equals_transformers(architecture, padded, monkeypatch):
    monkeypatch.setattr(chunked_head, "LOGITS_PER_CHUNK", 290 * 17)
    reference = make_model(architecture)
    model, forward = fast_form(reference)
    assert forward.attention == "packed" and forward.logit_shape
    weight = getattr(reference.config, "router_aux_loss_coef", 0.0)
    assert_same_loss_and_gradients(reference, model, replace(forward, with_router_loss=bool(weight)), padded, weight)


@pytest.mark.parametrize("most_padding", [0.15, 1])
@pytest.mark.parametrize("architecture", ["bloom", "lfm2", "phimoe"])
def test_models_that_cannot_be_packed_are_padded(architecture, most_padding, padded):
    reference = make_model(architecture)
    model, forward = fast_form(reference)
    assert forward.attention == "padded" and forward.logit_shape
    assert_same_loss_and_gradients(reference, model, replace(forward, most_padding=most_padding), padded)


@pytest.mark.parametrize(
    ("architecture", "ignored"), [("mistral", "sliding_window"), ("gemma2", "softcap"), ("llama", "packing")]
)
def test_the_comparison_and_the_probe_notice_wrong_attention(architecture, ignored, padded, monkeypatch):
    reference = make_model(architecture)
    model, forward = fast_form(reference)

    def careless(*args, **settings):
        return packed_attention.packed_attention(*args, **{**settings, ignored: None})

    monkeypatch.setitem(packed_attention.AttentionInterface._global_mapping, packed_attention.PACKED, careless)
    with pytest.raises(AssertionError):
        assert_same_loss_and_gradients(reference, model, forward, padded)
    assert fast_form(reference)[1].attention == "padded"


def test_logits_of_an_unknown_shape_are_left_to_the_model(padded):
    reference = make_model()
    reference.register_forward_hook(lambda _model, _args, output: output.__setitem__("logits", output.logits.sin()))
    model, forward = fast_form(reference)
    assert forward.logit_shape is None
    logits = reference(padded["input_ids"], padded["attention_mask"]).logits[:, :-1]
    plain = torch.nn.functional.cross_entropy(logits.mT, padded["labels"][:, 1:], reduction="sum")
    torch.testing.assert_close(summed_loss(forward, model, packed_form(padded))[0], plain)


def test_the_flash_kernel_gets_the_window(monkeypatch):
    def plain_varlen(query, key, value, bounds, _bounds, _longest, _also_longest, *, scale, window_size, **_gqa):
        row = torch.bucketize(torch.arange(len(query)), bounds[1:], right=True)
        distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
        visible = (row[:, None] == row) & (distance >= -window_size[1]) & (distance <= window_size[0])
        heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale).transpose(0, 1)

    tensors, packing = torch.randn(3, 1, 2, 25, 8), packed_attention.Packing.of([4, 21], torch.device("cpu"))
    expected, _ = packed_attention.packed_attention(None, *tensors, None, packing=packing, sliding_window=WINDOW)
    monkeypatch.setattr(packed_attention, "varlen_attn", plain_varlen)
    monkeypatch.setattr(packed_attention, "_has_flash_kernel", lambda *_: True)
    actual, _ = packed_attention.packed_attention(None, *tensors, None, packing=packing, sliding_window=WINDOW)
    torch.testing.assert_close(actual, expected)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)), 0)
        return result


def test_no_tensor_grows_with_tokens_times_vocabulary(monkeypatch):
    vocabulary = 5000
    monkeypatch.setattr(chunked_head, "LOGITS_PER_CHUNK", 64 * vocabulary)
    model, forward = fast_form(make_model(vocab_size=vocabulary))

    def largest(forward, rows):
        batch = pack([np.arange(100) + row for row in range(rows)], [np.ones(100, dtype=bool)] * rows)
        with LargestTensor() as watch:
            summed_loss(forward, model, batch)[0].backward()
        return watch.elements

    assert largest(forward, 2) == largest(forward, 20) == 64 * vocabulary
    assert largest(replace(forward, logit_shape=None), 20) == 2000 * vocabulary


@pytest.mark.parametrize("attention", ["packed", "padded"])
def test_neftune_scales_its_noise_by_each_rows_length_and_only_in_training(attention):
    model = fast_form(make_model())[0] if attention == "packed" else make_model()
    forward, lengths, seen = Forward(attention, most_padding=1, neftune_alpha=5), [200, 50], []
    model.model.layers[0].register_forward_pre_hook(lambda _layer, args: seen.append(args[0].flatten(0, 1)[:250]))
    batch = pack([np.arange(length) for length in lengths], [np.ones(length, dtype=bool) for length in lengths])
    for training in (True, False):
        summed_loss(forward, model.train(training), batch)
    clean = model.get_input_embeddings()(batch["tokens"])
    assert torch.equal(seen[1], clean)
    for length, noise in zip(lengths, (seen[0] - clean).split(lengths), strict=True):
        bound = 5 / (length * 32) ** 0.5
        assert noise.max().item() == pytest.approx(bound, rel=0.02) == -noise.min().item()


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_computed_once(seed):
    chance = np.random.default_rng(seed)
    rows = [chance.choice([1, 256], length) for length in chance.integers(1, 7, 9)]
    prefixes = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    distinct, stand_ins = packed_attention.share_prefixes(rows)
    assert len(distinct) == len(set(prefixes))
    assert [prefixes[position] for position in distinct[stand_ins]] == prefixes
