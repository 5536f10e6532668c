"""What setup.py decides to build, for the toolkits and cards that a machine may have."""

import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import setuptools
import torch
from expecttest import assert_expected_inline
from torch.utils import cpp_extension

ROOT = Path(__file__).parents[1]


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Runs setup.py up to the point where it would compile, with stand-ins for NVIDIA's tools."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    for name in ("CUDA_HOME", "_check_cuda_version"):
        monkeypatch.setattr(cpp_extension, name, getattr(cpp_extension, name))
    (tools := tmp_path / "bin").mkdir()

    def tool(name, output):
        (tools / name).unlink(missing_ok=True)
        if output is not None:
            (tools / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (tools / name).chmod(0o755)

    def run(nvcc="13.0", card=None, torch_cuda="13.0", **variables):
        known = "sm_80 sm_86 sm_89 sm_90" + " sm_100 sm_120" * (str(nvcc) >= "12.8")
        tool("nvcc", nvcc and f"release {nvcc} {known}\n_HERE_={tools}")
        tool("nvidia-smi", card)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        environment = {"PATH": str(tools), "CUDA_HOME": str(tmp_path)} | variables
        with mock.patch.dict(os.environ, environment, clear=True):
            found = runpy.run_path("setup.py")
            assert os.environ["MAX_JOBS"] == variables.get("MAX_JOBS", str(os.cpu_count()))
        has_cuda = any(library.name.endswith("_cuda") for library in found["LIBRARIES"])
        assert has_cuda == ("cuda_left_out" not in found["FACTS"])
        return found["FACTS"]

    return run


def test_what_is_built(configure):
    machines = [
        {"MAX_JOBS": "1"},
        {"nvcc": "12.8"},
        {"nvcc": "12.4", "torch_cuda": "12.8"},
        {"card": "8.6"},
        {"card": "12.0"},
        {"card": "12.0", "TORCH_CUDA_ARCH_LIST": "7.5 8.6;Hopper"},
        {"card": "8.9", "TORCH_EXT_BUILD": "native"},
        {"card": "7.5", "TORCH_EXT_BUILD": "native"},
        {"card": "9.0", "TORCH_EXT_BUILD": "native", "CUDA_VISIBLE_DEVICES": ""},
        {"nvcc": "12.1", "TORCH_EXT_BUILD": " CPU"},
    ]
    found = [configure(**machine) for machine in machines]
    assert_expected_inline(
        "\n".join(
            facts.get("cuda_left_out") or " ".join(facts["architectures"]) for facts in found
        ),
        """\
sm_80 sm_90 compute_90
sm_80 sm_90 compute_90
sm_80 sm_90 compute_90
sm_80 sm_90 compute_90
sm_80 sm_90 compute_90 sm_120
sm_86 sm_90 compute_90
sm_89
this build is for one machine, which showed no GPU from sm_80 on
this build is for one machine, which showed no GPU from sm_80 on
this build was asked for the CPU alone""",
    )
    assert [len(facts["instruction_sets"]) for facts in found[6:9]] == [1, 1, 1]
    assert len({len(facts["instruction_sets"]) for facts in found[:6] + found[9:]}) == 1


def test_torch_does_not_refuse_an_nvcc_of_another_release(configure):
    configure(nvcc="12.8", torch_cuda="13.0")
    assert cpp_extension._check_cuda_version("c++", None) is None


@pytest.mark.parametrize(
    "machine, reason",
    [({"nvcc": None}, "nvcc was not found"), ({"torch_cuda": None}, "without CUDA")],
)
def test_without_nvcc_or_a_cuda_torch_the_cpu_kernels_install(machine, reason, configure, capsys):
    assert reason in configure(**machine)["cuda_left_out"] and reason in capsys.readouterr().err


def test_with_both_a_build_that_would_lack_cuda_fails(configure, tmp_path):
    def refusal(**machine):
        with pytest.raises(SystemExit) as caught:
            configure(**machine)
        return str(caught.value).replace(str(tmp_path), "")

    messages = [
        refusal(nvcc="12.1"),
        refusal(nvcc="broken").split(" says")[0],
        refusal(nvcc="12.4", card="12.0"),
        refusal(TORCH_CUDA_ARCH_LIST="7.5"),
        refusal(CUDA_HOME="/nowhere"),
        refusal(TORCH_EXT_BUILD="gpu"),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
torch_ext: the CUDA kernels cannot be built, because they need nvcc 12.4 or later, and /bin/nvcc is 12.1. To install the CPU kernels alone, set TORCH_EXT_BUILD=cpu.
torch_ext: the CUDA kernels cannot be built, because /bin/nvcc --version
torch_ext: the CUDA kernels cannot be built, because nvcc 12.4 does not know compute capability 12.0. Use a newer one, or name other architectures in TORCH_CUDA_ARCH_LIST. To install the CPU kernels alone, set TORCH_EXT_BUILD=cpu.
torch_ext: the CUDA kernels cannot be built, because TORCH_CUDA_ARCH_LIST=7.5 names no architecture from 8.0 on. To install the CPU kernels alone, set TORCH_EXT_BUILD=cpu.
torch_ext: the CUDA kernels cannot be built, because CUDA_HOME names /nowhere, which lacks the nvcc that PATH has. To install the CPU kernels alone, set TORCH_EXT_BUILD=cpu.
torch_ext: expected TORCH_EXT_BUILD to be all, native or cpu, got 'gpu'""",
    )
