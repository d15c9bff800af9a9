"""What is only there for speed must not change a result."""

import multiprocessing
from functools import partial

import pytest
import torch

from tests.launching import COSYVOICE, GOLDEN, LLM, ROWS, assert_same_run, run
from tests.tiny_llms import save_model, uneven_chats, write_rows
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


def count_compilations(note, _rank):
    """The graphs run as they are: generating C++ would take a minute."""
    torch.compile = partial(torch.compile, backend=lambda graph, _inputs: note.touch() or graph)


@pytest.mark.parametrize("script", [LLM, COSYVOICE])
def test_compiled_layers_train_alike(script, tmp_path):
    settings = {"max_steps": 3, "global_batch_size": 3, "report_to": "none"}
    if script == LLM:
        rows = write_rows(tmp_path / "rows.jsonl", uneven_chats())
        settings.update(model=save_model(tmp_path / "model", "llama"), train_data=rows)
    else:
        settings.update(model=GOLDEN / "model", train_data=ROWS)
    noting = partial(count_compilations, tmp_path / "note")
    compiled = run(script, tmp_path / "compiled", torch_compile=True, before=noting, **settings)
    assert (tmp_path / "note").exists()
    assert_same_run(compiled, run(script, tmp_path / "plain", **settings), 1e-4)
