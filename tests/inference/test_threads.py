"""The Python API in threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

import trainyard
from modeling.own_random import OwnRandomNumbers
from tests.launching import ROOT
from tests.tiny_llms import save_model
from trainyard import turns

STORED = ROOT / "tests/stored/format-1"


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_loads_and_calls_give_what_they_give_alone_and_draw_no_global_numbers(tmp_path):
    save_model(tmp_path, "qwen2")
    paths = [tmp_path, tmp_path, STORED / "final", *(STORED / kind / "final" for kind in ("graphdoc", "linenet"))]
    paths += [STORED / "ernie_sat/final", STORED / "llm/galore/checkpoint-2"]
    page = min(STORED.glob("graphdoc/data/*/*.png"))
    before = global_states()
    with ThreadPoolExecutor(4) as threads:
        models = list(threads.map(trainyard.load, paths))
        one, other, synthesizer, labeller, detector, *_ = models
        for model in models:  # Python 3.12 has no lock around these, so none may be left for a call.
            lazy = {name for name, value in vars(type(model)).items() if isinstance(value, cached_property)}
            assert lazy <= vars(model).keys()
        sampling = {"temperature": 1.0, "max_new_tokens": 12}
        calls = [partial(model, "when", seed=seed, **sampling) for seed in range(4) for model in (one, other)]
        calls += [partial(one.batch, ["when", "and?"], **sampling), partial(labeller, page), partial(detector, page)]
        calls += [lambda seed=seed: synthesizer("Hi.", seed=seed).samples.tolist() for seed in range(2)]
        together = list(threads.map(lambda call: call(), calls))
    assert together == [call() for call in calls] and len(set(together[:8])) == 4
    assert global_states() == before


def test_calls_run_side_by_side_and_a_load_waits_for_them():
    order = []

    def load():
        with turns.alone():
            order.append("load")

    def call():
        with turns.shared():
            order.append("second call")

    with ThreadPoolExecutor(1) as threads, turns.shared():
        threads.submit(call).result(timeout=60)
        loading = threading.Thread(target=load)
        loading.start()
        loading.join(0.2)
        order.append("first call")
    loading.join()
    assert order == ["second call", "first call", "load"]


def test_own_random_numbers_are_those_of_the_seed():
    def drawn():
        layers = nn.Sequential(nn.Linear(3, 4), nn.Embedding(5, 6), nn.Conv2d(2, 2, 3))
        return [*layers.parameters(), nn.init.trunc_normal_(torch.empty(20)), torch.randn(3), torch.randperm(9)]

    torch.manual_seed(7)
    expected = drawn()
    before = global_states()
    with OwnRandomNumbers(7):
        torch.testing.assert_close(drawn(), expected, rtol=0, atol=0)
    assert global_states() == before
