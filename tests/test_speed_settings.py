"""What is only there for speed must not change a result."""

import multiprocessing

import pytest
import torch

from training import cpu_tuning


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
