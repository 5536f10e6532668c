"""Every operator's outputs and gradients, in every dtype and layout."""

import pytest
import torch

from tests.cases import CASES, TYPICAL
from tests.checks import DTYPES, assert_close, check, copies, results, short, upstream_gradient
from tests.layouts import DENSE, LAYOUTS, channels_last

pytestmark = pytest.mark.usefixtures("no_small_kernels")

typical = pytest.mark.parametrize("case", TYPICAL, ids=str)


def resized(case, shape):
    return type(case)(shape, case.options)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, dtype, layout, device):
    check(case, device, dtype, DENSE[layout])


@typical
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_images_in_one_layout(case, layout, device):
    for dtype in (torch.bfloat16, torch.float32):
        check(case, device, dtype, LAYOUTS[layout])


@typical
@pytest.mark.parametrize("others", DENSE)
def test_each_argument_in_its_own_layout(case, others, device):
    for name in [*case.tensors(), "grad_output"]:
        for layout in LAYOUTS.values():
            layouts = {**dict.fromkeys(case.images, DENSE[others]), name: layout}
            check(case, device, torch.bfloat16, layouts)


@typical
@pytest.mark.parametrize("layout", DENSE)
def test_expanded_arguments(case, layout, device):
    for name in case.tensors().keys() - case.buffers:
        arguments = case.arguments(device, torch.float32, DENSE[layout])
        value = arguments[name].detach()
        arguments[name] = value[:1].expand_as(value).requires_grad_()
        check(case, device, torch.float32, DENSE[layout], arguments=arguments)


@typical
@pytest.mark.parametrize("layout", DENSE)
def test_expanded_gradient(case, layout, device):
    ours, exact = case.arguments(device, torch.float32, DENSE[layout]), case.arguments()
    case.ours(**ours, **case.keywords()).sum().backward()
    case.stock(**exact, **case.keywords()).sum().backward()
    assert_close(ours["input"].grad, exact["input"].grad)


@typical
@pytest.mark.parametrize("layout", DENSE)
def test_output_keeps_the_memory_format(case, layout, device):
    found = check(case, device, torch.float32, DENSE[layout])
    for name in ("output", "grad_input"):
        assert found[name].stride() == DENSE[layout](found[name]).stride()


@typical
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_one_gradient_at_a_time(case, dtype, layout, device):
    for wanted in case.tensors().keys() - case.buffers:
        arguments = case.arguments(device, dtype, DENSE[layout])
        for name, tensor in arguments.items():
            tensor.requires_grad_(name == wanted)
        check(case, device, dtype, DENSE[layout], arguments=arguments)


@typical
def test_empty_batch(case, device):
    case = resized(case, (0, *case.shape[1:]))
    found = check(case, device, torch.float32)
    assert found["output"].size(0) == 0
    assert not found.get("grad_weight", torch.zeros(())).any()


@typical
@pytest.mark.parametrize("layout", DENSE)
def test_repeats_bit_for_bit(case, layout, device):
    case = resized(case, (16, *case.shape[1:]))
    gradient = DENSE[layout](upstream_gradient(case, case.arguments()).to(device, torch.float32))
    runs = [
        results(case, case.ours, case.arguments(device, torch.float32, DENSE[layout]), gradient)
        for _ in range(20)
    ]
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@typical
def test_results_do_not_depend_on_the_thread_count(case):
    case = resized(case, (512, *case.shape[1:]))
    arguments = case.arguments("cpu", torch.float32, channels_last)
    gradient, threads, runs = (
        upstream_gradient(case, arguments).float(),
        torch.get_num_threads(),
        [],
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(results(case, case.ours, copies(arguments, "cpu"), gradient))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*runs, rtol=0, atol=0)
