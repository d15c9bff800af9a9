"""What is only there for speed must not change a result."""

import multiprocessing
from functools import partial

import psutil
import pytest
import torch
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer

from modeling.chunked_head import padded_head
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.packed_attention import Packing
from modeling.token_scores import label_smoothing_loss, score_tokens
from tests import faults
from tests.launching import GOLDEN, TOY, run
from training.engines import cpu_tuning

pytestmark = pytest.mark.slow


def products(with_onednn):
    cpu_tuning._LEAST_PRODUCTS = 1
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in {"mm": cpu_tuning._mm, "addmm": cpu_tuning._addmm}.items() if with_onednn else ():
        library.impl(name, kernel, "CPU")
    torch.manual_seed(0)
    left, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, 7), (5, 7), (5,)))
    with torch.profiler.profile() as profile:
        results = [
            torch.nn.functional.linear(left, weight, bias),
            torch.addmm(bias, left, weight.T, beta=2, alpha=3),
            torch.addmm(bias[:1], left, weight.T),
            left[:, ::2] @ weight.T[::2],
            torch.arange(360.0).view(9, 40).T.double() @ left.double(),
            left.double() @ weight.double().T,
        ]
    results += torch.autograd.grad(sum(result.square().sum() for result in results), (left, weight, bias))
    return [result.detach().numpy() for result in results], any("mkldnn" in event.name for event in profile.events())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_products_equal_torchs():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:  # it replaces kernels of the whole process
        (plain, _), (ours, was_used) = pool.map(products, (False, True))
    assert was_used
    for actual, expected in zip(ours, plain, strict=True):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("with_log_probs", [False, True])
def test_a_head_padded_for_tensor_cores_follows_the_plain_formula(with_log_probs):
    torch.manual_seed(0)
    hidden = torch.randn(30, 16, requires_grad=True)
    head = torch.nn.Linear(16, 13)
    targets = torch.randint(13, (30,))
    assert padded_head(head.weight, torch.bfloat16).shape == (64, 16)
    with torch.autocast("cpu", torch.bfloat16):
        scores = score_tokens(hidden, head.weight, head.bias, targets, with_means=not with_log_probs)
    loss = -scores.log_probs.sum() if with_log_probs else label_smoothing_loss(scores, 0.1, 13).sum()
    smoothing = 0.0 if with_log_probs else 0.1
    wanted = torch.full((30, 13), smoothing / 12).scatter(1, targets[:, None], 1 - smoothing)
    expected = torch.nn.functional.kl_div(head(hidden).log_softmax(1), wanted, reduction="sum")
    results = ([value, *torch.autograd.grad(value, [hidden, *head.parameters()])] for value in (loss, expected))
    for ours, plain in zip(*results, strict=True):
        assert torch.dist(ours, plain) < 0.01 * plain.norm()


def test_joined_projections_equal_transformers_layer():
    torch.manual_seed(0)
    backbone = CosyVoiceFolder.open(GOLDEN / "model").build_model().backbone
    layer, hidden = backbone.layers[0], torch.randn(1, 12, backbone.config.hidden_size, requires_grad=True)
    rotation = backbone.rotary_emb(hidden, torch.tensor([[*range(7), *range(5)]]))
    packing = Packing.of([7, 5], hidden.device)
    fused = layer.fused_forward(hidden, rotation, packing)
    plain = Qwen2DecoderLayer.forward(layer, hidden, position_embeddings=rotation, packing=packing)
    results = ([out, *torch.autograd.grad(out.square().sum(), [hidden, *layer.parameters()])] for out in (fused, plain))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def resident_bytes():
    return psutil.Process().memory_info().rss


def check_settings(keeps_memory, rank):
    def check(_number, _engine):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        block = torch.ones(2**27, dtype=torch.uint8)
        while_held = resident_bytes()
        del block
        assert (while_held - resident_bytes() < 2**26) is keeps_memory

    faults._before_step(check)


@pytest.mark.parametrize("tuning", [True, False])
def test_freed_memory_is_kept_only_with_cpu_tuning_and_cudnns_attention_is_off(tuning, tmp_path):
    run(TOY, tmp_path, max_steps=1, cpu_tuning=tuning, before=partial(check_settings, tuning))
