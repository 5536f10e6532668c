"""PyTorch's own OpInfo and ModuleInfo samples and error inputs, through our operators."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import torch_ext
from tests.checks import assert_close, short
from torch_ext import functional

FUNCTIONS = "batch_norm avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d conv1d conv2d"
MODULES = "BatchNorm1d BatchNorm2d BatchNorm3d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d Conv1d Conv2d"
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=short)


@functools.cache
def op_info(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


@functools.cache
def module_info(name):
    from torch.testing._internal.common_modules import module_db

    return next(info for info in module_db if info.module_cls is getattr(torch.nn, name))


@pytest.fixture(autouse=True)
def global_flags_stay_settable():
    """Importing PyTorch's test utilities freezes `torch.backends`."""
    op_info("batch_norm")
    vars(torch.backends)["m"].__dict__["__allow_nonbracketed_mutation_flag"] = True


def as_depthwise(function):
    """Few samples are depthwise. The others lend their shapes and windows."""

    def call(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        channels = input.size(1 - weight.dim())
        rows = torch.arange(channels * max(len(weight) // channels, 1)) % len(weight)
        arguments = input, weight[rows, :1], None if bias is None else bias[rows]
        grouping = [channels] * (function in (F.conv1d, F.conv2d))
        return function(*arguments, stride, padding, dilation, *grouping)

    return call


def functions(name):
    if name.startswith("conv"):
        return as_depthwise(getattr(functional, f"depthwise_{name}")), as_depthwise(
            getattr(F, name)
        )
    return getattr(functional, name), getattr(F, name)


def copied(value, device, dtype):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(device, dtype, copy=True).requires_grad_(value.requires_grad)


def results(function, arguments, keywords, parameters=()):
    output = function(*arguments, **keywords)
    tensors = [
        t for t in (*arguments, *keywords.values(), *parameters) if isinstance(t, torch.Tensor)
    ]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    weights = torch.linspace(-1, 1, output.numel()).bfloat16().view(output.shape).to(output)
    gradients = (
        torch.autograd.grad(output, leaves, weights, materialize_grads=True) if leaves else ()
    )
    return [output, *gradients, *(t for t in tensors if t.is_floating_point())]


def compare(found, exact, stock):
    for one in zip(found, exact, stock, strict=True):
        assert_close(*one)


@dtypes
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_op_samples(name, dtype, device):
    ours, stock = functions(name)
    samples = list(op_info(name).sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        found = []
        for function, place in (
            (ours, (device, dtype)),
            (stock, ("cpu", torch.float64)),
            (stock, ("cpu", dtype)),
        ):
            arguments = [copied(value, *place) for value in (sample.input, *sample.args)]
            keywords = {key: copied(value, *place) for key, value in sample.kwargs.items()}
            found.append(results(function, arguments, keywords))
        compare(*found)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS.split() if name != "batch_norm"])
def test_op_error_inputs(name, device):
    cases = list(op_info(name).error_inputs(device))
    assert cases
    for case in cases:
        sample, function = case.sample_input, functions(name)[0]
        keywords = dict(sample.kwargs)
        if name.startswith("conv"):
            function = getattr(functional, f"depthwise_{name}")
            if keywords.pop("groups", 1) != 1:  # which ours do not take
                continue
        with pytest.raises((RuntimeError, ValueError, TypeError), match=r"torch_ext\..*expected"):
            function(sample.input, *sample.args, **keywords)


def build(name, constructor):
    layer = getattr(torch.nn, name)(*constructor.args, **constructor.kwargs)
    if name.startswith("Conv"):
        channels, _, *others = constructor.args
        layer = type(layer)(
            channels, channels, *others, **constructor.kwargs | {"groups": channels}
        )
    return layer


@dtypes
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODULES.split())
def test_module_samples(name, training, dtype, device):
    info = module_info(name)
    samples = info.module_inputs_func(info, device, dtype, requires_grad=True, training=training)
    assert samples
    for sample in samples:
        layer = build(name, sample.constructor_input).to(device, dtype).train(training)
        layers = layer, *(copy.deepcopy(layer).to("cpu", one) for one in (torch.float64, dtype))
        assert type(torch_ext.accelerate(layer)) is not type(layers[1])
        places = (device, dtype), ("cpu", torch.float64), ("cpu", dtype)
        found = []
        for one, place in zip(layers, places, strict=True):
            inputs = [copied(value, *place) for value in sample.forward_input.args]
            found.append(results(one, inputs, {}, [*one.parameters(), *one.buffers()]))
        compare(*found)


def test_module_error_inputs(device):
    for name in MODULES.split():
        info = module_info(name)
        make = info.module_error_inputs_func or (lambda *_, **__: [])
        for case in make(info, device, torch.float32, requires_grad=False, training=True):
            sample = case.module_error_input
            with pytest.raises(case.error_type):
                layer = info.module_cls(
                    *sample.constructor_input.args, **sample.constructor_input.kwargs
                )
                torch_ext.accelerate(layer.to(device))(*sample.forward_input.args)
