import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-poison", action="store_true", help="leave new tensors uninitialised")


def pytest_configure(config):
    torch.utils.deterministic.fill_uninitialized_memory = not config.getoption("--no-poison")
    config.addinivalue_line("markers", "cuda: needs a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.mkldnn.enabled = False  # stock convolution can crash with it on unusual shapes
    yield
    torch.compiler.reset()
