import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_ext  # noqa: F401  (it declares the ops)
from tests import pointwise_stand_in, replay_stand_in
from torch_ext._ops import depthwise_kernels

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
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(config.rootpath / ".pytest_cache/inductor")
    config.addinivalue_line("markers", "cuda: needs a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def place(device, monkeypatch):
    """A device that replays graphs."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if device == "cpu":
        replay_stand_in.install(monkeypatch)
    return device


@pytest.fixture
def gpu(device, monkeypatch):
    """A device that fuses 1x1 convolutions."""
    with pointwise_stand_in.installed(monkeypatch) if device == "cpu" else contextlib.nullcontext():
        yield device


@pytest.fixture
def hosts_on_tensor_cores(monkeypatch):
    """Depthwise kernels host norms wherever they can, and not only where that pays."""
    monkeypatch.setattr(depthwise_kernels.Hosting, "pays", lambda self, _: self.norms)


@pytest.fixture
def switch():
    """Sets the bits of csrc/common/host/switches.h until the test ends."""

    def set_bits(bits):
        for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
            torch.ops.torch_ext._set_switches(torch.empty(0, device=device), bits)

    yield set_bits
    set_bits(0)


@pytest.fixture
def no_small_kernels(switch):
    """Small tensors then run the kernels that large ones do. test_small_kernels.py has the rest."""
    switch(1)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.mkldnn.enabled = False  # stock convolution can crash with it on unusual shapes
    yield
    torch.compiler.reset()
