"""Building, loading and describing the package."""

import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import setuptools
import torch
from expecttest import assert_expected_inline

import torch_ext
from tests.cases import TINY
from tests.checks import check
from torch_ext import _library

ROOT = Path(__file__).parents[1]
INSTRUCTION_SETS = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}


def python(*arguments, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_public_surface():
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torch_ext::")
    ]
    lines = [
        str(torch._C._get_schema(*name.partition(".")[::2]))
        for name in sorted(names)
        if "::_" not in name
    ]
    for module in (torch_ext, torch_ext.functional, torch_ext.nn, torch_ext.optim):
        for name in module.__all__:
            value = getattr(module, name)
            arguments = (
                f"({', '.join(inspect.signature(value).parameters)})" if callable(value) else ""
            )
            lines.append(f"{module.__name__}.{name}{arguments}")
    assert_expected_inline(
        "\n".join(lines),
        """\
torch_ext::adamw(Tensor[] params, Tensor[] grads, Tensor[] exp_avgs, Tensor[] exp_avg_sqs, Tensor[] steps, Tensor[] max_exp_avg_sqs, Tensor[] residuals, Tensor? tensor_lr=None, Tensor? grad_scale=None, Tensor? found_inf=None, *, float lr=0.001, float beta1=0.90000000000000002, float beta2=0.999, float eps=1e-08, float weight_decay=0.01, bool maximize=False, str formula="torch", str? compensation=None, int seed=0, float? max_grad_norm=None) -> (Tensor[] next_params, Tensor[] next_exp_avgs, Tensor[] next_exp_avg_sqs, Tensor[] next_steps, Tensor[] next_max_exp_avg_sqs, Tensor[] next_residuals)
torch_ext::adamw_(Tensor(a!)[] params, Tensor[] grads, Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] steps, Tensor(f!)[] max_exp_avg_sqs, Tensor(g!)[] residuals, Tensor? tensor_lr=None, Tensor? grad_scale=None, Tensor? found_inf=None, *, float lr=0.001, float beta1=0.90000000000000002, float beta2=0.999, float eps=1e-08, float weight_decay=0.01, bool maximize=False, str formula="torch", str? compensation=None, int seed=0, float? max_grad_norm=None) -> ()
torch_ext::adaptive_avg_pool1d(Tensor input, int[1] output_size) -> Tensor
torch_ext::adaptive_avg_pool2d(Tensor input, SymInt[2] output_size) -> Tensor
torch_ext::avg_pool1d(Tensor input, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], bool ceil_mode=False, bool count_include_pad=True) -> Tensor
torch_ext::avg_pool2d(Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor
torch_ext::batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, Tensor? bias=None, bool training=False, float momentum=0.10000000000000001, float eps=1.0000000000000001e-05, *, str? activation=None, float negative_slope=0.01, Tensor? residual=None) -> Tensor
torch_ext::depthwise_conv1d(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=[1], int[1] padding=[0], int[1] dilation=[1], *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=[1], str padding="valid", int[1] dilation=[1], *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, str padding="valid", int[2] dilation=1, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv2d_glu(Tensor input, Tensor weight, Tensor? bias=None, int[2] padding=1, *, str? input_activation=None, str? gate="silu", bool interleaved=False, float negative_slope=0.01) -> Tensor
torch_ext.accelerate(model)
torch_ext.functional
torch_ext.nn
torch_ext.optim
torch_ext.functional.adamw_(params, grads, exp_avgs, exp_avg_sqs, steps, max_exp_avg_sqs, residuals, lr, beta1, beta2, eps, weight_decay, maximize, formula, compensation, seed, max_grad_norm, grad_scale, found_inf)
torch_ext.functional.adaptive_avg_pool1d(input, output_size, out)
torch_ext.functional.adaptive_avg_pool2d(input, output_size, out)
torch_ext.functional.avg_pool1d(input, kernel_size, stride, padding, ceil_mode, count_include_pad, out)
torch_ext.functional.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, out)
torch_ext.functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps, activation, negative_slope, residual)
torch_ext.functional.depthwise_conv1d(input, weight, bias, stride, padding, dilation, activation, negative_slope, out)
torch_ext.functional.depthwise_conv2d(input, weight, bias, stride, padding, dilation, activation, negative_slope, out)
torch_ext.functional.depthwise_conv2d_glu(input, weight, bias, padding, input_activation, gate, interleaved, negative_slope)
torch_ext.nn.AdaptiveAvgPool1d(output_size)
torch_ext.nn.AdaptiveAvgPool2d(output_size)
torch_ext.nn.AvgPool1d(kernel_size, stride, padding, ceil_mode, count_include_pad)
torch_ext.nn.AvgPool2d(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
torch_ext.nn.BatchNorm1d(args, activation, negative_slope, kwargs)
torch_ext.nn.BatchNorm2d(args, activation, negative_slope, kwargs)
torch_ext.nn.BatchNorm3d(args, activation, negative_slope, kwargs)
torch_ext.nn.DepthwiseConv1d(channels, kernel_size, stride, padding, dilation, bias, padding_mode, multiplier, activation, negative_slope, device, dtype)
torch_ext.nn.DepthwiseConv2d(channels, kernel_size, stride, padding, dilation, bias, padding_mode, multiplier, activation, negative_slope, device, dtype)
torch_ext.nn.DepthwiseConv2dGLU(channels, kernel_size, padding, bias, input_activation, gate, interleaved, negative_slope, device, dtype)
torch_ext.nn.SyncBatchNorm(args, activation, negative_slope, kwargs)
torch_ext.optim.AdamW(params, lr, betas, eps, weight_decay, amsgrad, maximize, foreach, capturable, differentiable, fused, max_grad_norm, compensation, state_dtype, seed)
torch_ext.optim.TransformersAdamW(params, lr, betas, eps, weight_decay, correct_bias, no_deprecation_warning, max_grad_norm, compensation, state_dtype, seed)""",
    )


def test_info():
    run = python("-m", "torch_ext", "info")
    assert run.returncode == 0, run.stderr
    for fact in (torch.__version__, _library.INSTRUCTION_SET, "CUDA library", "GPU architectures"):
        assert fact in run.stdout


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_other_instruction_sets(name):
    order = list(INSTRUCTION_SETS)
    if order.index(name) >= order.index(_library.INSTRUCTION_SET):
        pytest.skip(
            "the other tests run it" if name == _library.INSTRUCTION_SET else f"needs {name}"
        )
    script = (
        "import sys, pytest, torch_ext\n"
        f"assert torch_ext._library.INSTRUCTION_SET == {name!r}\n"
        "sys.exit(pytest.main(['-xq', '-m', 'not cuda', 'tests/test_values.py::test_values']))"
    )
    run = python("-c", script, ATEN_CPU_CAPABILITY=INSTRUCTION_SETS[name])
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("library", ["_cpu_*", "_cuda"])
def test_a_broken_library_gives_the_loaders_message_and_the_fix(library, tmp_path):
    if library == "_cuda" and _library.CUDA_LIBRARY_PROBLEM:
        pytest.skip("needs the CUDA library")
    shutil.copytree(ROOT / "torch_ext", tmp_path / "torch_ext")
    for path in tmp_path.glob(f"torch_ext/{library}.abi3.so"):
        path.write_bytes(b"not a library")
    run = python("-m", "torch_ext", "info", cwd=tmp_path)
    report = run.stdout if library == "_cuda" else run.stderr
    assert "file too short" in report and "pip install" in report


@pytest.mark.cuda
def test_an_uncovered_gpu_runs_stock_with_one_warning(monkeypatch):
    monkeypatch.setattr(_library, "gpu_problem", lambda index: "Rebuild it.")
    _library._covers_gpu.cache_clear()
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            warnings.simplefilter("always")
            for case in TINY:
                check(case, "cuda", torch.float64)
    finally:
        _library._covers_gpu.cache_clear()
    assert sum("Rebuild it." in str(warning.message) for warning in caught) == 1
    assert not any(event.name.startswith("torch_ext::") for event in profile.events())


@pytest.fixture
def configure(monkeypatch):
    """Runs setup.py up to the point where it would compile."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    return lambda: runpy.run_path("setup.py")


@pytest.mark.parametrize("missing", ["nvcc", "CUDA torch"])
def test_build_says_why_cuda_is_left_out(missing, configure, monkeypatch, tmp_path, capsys):
    os.environ["CUDA_HOME"] = str(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0" if missing == "nvcc" else None)
    found = configure()
    assert {library.name.split("_")[2] for library in found["LIBRARIES"]} == {"cpu"}
    reason = "nvcc was not found" if missing == "nvcc" else "was built without CUDA"
    assert reason in capsys.readouterr().err and reason in json.dumps(found["FACTS"])


def test_build_honours_the_architecture_list_and_job_count(configure):
    os.environ.update(TORCH_CUDA_ARCH_LIST="7.5 8.6;Hopper", MAX_JOBS="1")
    assert configure()["gpu_architectures"]() == ["sm_86", "sm_90", "compute_90"]
    assert os.environ["MAX_JOBS"] == "1"


def test_demo_on_a_folder_of_images(tmp_path):
    from torchvision.utils import save_image

    for index in range(10):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        save_image(torch.rand(3, 40, 50), tmp_path / str(index % 2) / f"{index}.png")
    options = ["--data", str(tmp_path), "--size", "64", "--steps", "2", "--model", "convnext_atto"]
    run = python("-m", "examples.demo", *options, CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 0, run.stderr
    (line,) = (line for line in run.stdout.splitlines() if line.startswith("last loss"))
    stock, ours = map(float, line.split()[-2:])
    assert ours == pytest.approx(stock, abs=0.01)
