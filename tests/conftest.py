import json
import os
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Everything but the tests marked `cuda` is about CPU ranks. Those run with TRAINYARD_TEST_CUDA=1.
if not os.environ.get("TRAINYARD_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch

pytest.register_assert_rewrite("tests.launching")

# A test file that imports one of these starts processes, a browser or a compiler.
SLOW_IMPORTS = {"run", "Launch", "subprocess", "expect", "compile_blocks"}


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["TRAINYARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))  # also hides the user's Accelerate config and token
    os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path_factory.mktemp("extensions"))


@pytest.fixture(scope="session")
def zero3_without_reuse(tmp_path_factory):
    """With its default limits ZeRO-3 keeps a tiny model gathered, which hides ranks that are out of step."""
    config = json.loads((Path(__file__).parents[1] / "ds_configs/zero3.json").read_text())
    for limit in ("max_reuse_distance", "max_live_parameters", "prefetch_bucket_size", "param_persistence_threshold"):
        config["zero_optimization"][f"stage3_{limit}"] = 0
    path = tmp_path_factory.mktemp("deepspeed") / "strict.json"
    path.write_text(json.dumps(config))
    return path


@pytest.fixture
def prepared(tmp_path):
    from tests.llm_files import Prepared
    from tests.tiny_llms import write_rows

    return lambda *rows, **options: Prepared(write_rows(tmp_path / "rows.jsonl", rows), **options)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Run only the tests for daily work")


def is_fast(item):
    is_slow = SLOW_IMPORTS & vars(item.module).keys()
    return not is_slow or item.get_closest_marker("fast")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--fast"):
        items[:] = filter(is_fast, items)
    # Files of a few long tests go first, or one worker would be left alone with them at the end.
    first = ("test_webui_browser", "test_slurm", "test_packaging", "test_launchers")
    items.sort(key=lambda item: item.path.stem not in first)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU; run `make test-cuda`")
