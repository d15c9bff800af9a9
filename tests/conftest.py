import os

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Everything but the tests marked `cuda` is about CPU ranks. Those run with TRAINYARD_TEST_CUDA=1.
if not os.environ.get("TRAINYARD_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch

pytest.register_assert_rewrite("tests.launching")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["TRAINYARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))  # also hides the user's Accelerate config and token
    os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path_factory.mktemp("extensions"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU; run `make test-cuda`")
