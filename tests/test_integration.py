"""Every operator under autograd, autocast, the compiler, export and CUDA graphs."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.cases import TINY, TYPICAL
from tests.checks import assert_close, check, copies, noise, results, short, upstream_gradient
from tests.layouts import DENSE, channels_last

pytestmark = pytest.mark.usefixtures("no_small_kernels")

tiny = pytest.mark.parametrize("case", TINY, ids=str)
typical = pytest.mark.parametrize("case", TYPICAL, ids=str)


def as_function_of_leaves(case, arguments, function):
    names = [name for name, tensor in arguments.items() if tensor.requires_grad]

    def call(*leaves):
        buffers = {name: arguments[name].clone() for name in arguments.keys() - names}
        return function(**dict(zip(names, leaves, strict=True)), **buffers, **case.keywords())

    return call, tuple(arguments[name] for name in names)


@tiny
def test_first_and_second_derivatives(case, device):
    call, leaves = as_function_of_leaves(case, case.arguments(device), case.ours)
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)


@tiny
@pytest.mark.parametrize("layout", DENSE)
def test_opcheck(case, layout, device):
    arguments = case.arguments(device, torch.float32, DENSE[layout])
    overload = case.op.padding if isinstance(case.options.get("padding"), str) else case.op.default
    report = torch.library.opcheck(overload, (), {**arguments, **case.keywords()})
    assert set(report.values()) == {"SUCCESS"}


@tiny
@pytest.mark.parametrize("layout", DENSE)
def test_compiles_once_for_all_sizes(case, layout, device):
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=True)

    def check_at(batch, extra):
        shape = (batch, case.shape[1], *(size + extra + d for d, size in enumerate(case.shape[2:])))
        check(type(case)(shape, case.options), device, torch.float32, DENSE[layout], compiled)

    check_at(11, extra=8)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_at(19, extra=16)


@tiny
def test_export(case, device):
    class Layer(torch.nn.Module):
        def forward(self, arguments):
            return case.ours(**arguments, **case.keywords())

    program = torch.export.export(Layer(), (case.arguments(device, torch.float32),))
    assert f"torch_ext.{case.name}" in program.graph_module.code
    module = program.module()
    check(
        case,
        device,
        torch.float32,
        function=lambda **given: module({name: given[name] for name in case.tensors()}),
    )


@tiny
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_func_transforms(case, device):
    case = (
        type(case)(case.shape, case.options | {"tracks": False})
        if case.options.get("training")
        else case
    )
    found = []
    for function in (case.ours, case.stock):
        call, leaves = as_function_of_leaves(case, case.arguments(device), function)
        gradient = torch.func.grad(
            lambda *given, f=call: f(*given).sin().sum(), (*range(len(leaves)),)
        )
        stacked = [torch.stack([leaf, leaf + 1]) for leaf in leaves]
        tangents = tuple(map(torch.ones_like, leaves))
        with forward_ad.dual_level(), torch.no_grad():
            dual = forward_ad.unpack_dual(call(*map(forward_ad.make_dual, leaves, tangents)))
        found.append(
            [
                dual.tangent,
                gradient(*leaves),
                torch.func.vmap(gradient)(*stacked),
                torch.func.jvp(call, leaves, tangents),
            ]
        )
    torch.testing.assert_close(*found)


@tiny
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(case, device):
    found = []
    for function in (case.ours, case.stock):
        call, leaves = as_function_of_leaves(case, case.arguments(device), function)
        output = call(*leaves)
        gradients = noise(3, *output.shape, seed=3).to(device)
        backward = functools.partial(torch.autograd.grad, output, leaves, retain_graph=True)
        jacobian = torch.autograd.functional.jacobian(call, leaves, vectorize=True)
        found.append(
            [
                backward(gradients, is_grads_batched=True),
                torch.func.vmap(backward)(gradients),
                jacobian,
            ]
        )
    torch.testing.assert_close(*found)


@tiny
def test_flops_are_stocks(case, device):
    counts = []
    for function in (case.ours, case.stock):
        with FlopCounterMode(display=False) as counter:
            output = function(**case.arguments(device), **case.keywords())
            forward = counter.get_total_flops()
            output.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0][0] == counts[1][0]
    # Stock's count of a backward takes in any padding that it has had to add apart.
    if case.name == "causal_conv1d":
        # The depthwise kernels take stock's formula, and the causal ones count two products.
        assert counts[0][1] in (counts[1][1], 3 * counts[0][0])
    else:
        assert counts[0] == counts[1] or isinstance(case.options["padding"], str)


@tiny
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant, device):
    found = []
    for function in (case.ours, case.stock):
        arguments = case.arguments(device)

        def call(input, function=function, arguments=arguments):
            return function(**{**arguments, "input": input}, **case.keywords())

        checkpoint(call, arguments["input"], use_reentrant=reentrant).square().sum().backward()
        found.append({name: t.grad if t.requires_grad else t for name, t in arguments.items()})
    torch.testing.assert_close(*found)


@typical
@pytest.mark.parametrize("lowered_input", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)
def test_autocast(case, dtype, lowered_input, device):
    # Values that the lower dtype holds exactly, so that float64 is a fair reference.
    arguments = copies(case.arguments(device, dtype), device, torch.float32)
    if lowered_input:
        arguments.update(
            copies({n: t for n, t in arguments.items() if n in case.images}, device, dtype)
        )
    gradient = upstream_gradient(case, arguments).to(dtype)
    exact = results(case, case.stock, copies(arguments, "cpu", torch.float64), gradient.double())

    def under_autocast(function):
        cast = torch.autocast(device, dtype)(function)
        return results(case, cast, copies(arguments, device), gradient.to(device))

    ours, stock = under_autocast(case.ours), under_autocast(case.stock)
    for name in exact:
        assert ours[name].dtype == stock[name].dtype, name
        assert_close(ours[name].to(dtype), exact[name], stock[name], name)


@tiny
def test_meta_and_inference_mode(case, device):
    expected = case.stock(**case.arguments(), **case.keywords())
    assert case.ours(**case.arguments("meta"), **case.keywords()).shape == expected.shape
    with torch.inference_mode():
        assert_close(case.op(**case.arguments(device), **case.keywords()), expected)


@typical
@pytest.mark.cuda
@pytest.mark.parametrize("layout", DENSE)
def test_graph_replay_equals_eager(case, layout):
    arguments = case.arguments("cuda", torch.bfloat16, DENSE[layout])
    gradient = DENSE[layout](upstream_gradient(case, arguments).to("cuda", torch.bfloat16))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results(case, case.ours, arguments, gradient)
    with torch.no_grad():
        arguments["input"].mul_(-2)
    twins = {n: t.detach().clone().requires_grad_(t.requires_grad) for n, t in arguments.items()}
    graph.replay()
    torch.testing.assert_close(replayed, results(case, case.ours, twins, gradient), rtol=0, atol=0)


@typical
@pytest.mark.cuda
def test_two_streams_at_once(case):
    case = type(case)((2048, *case.shape[1:]), case.options)
    gradient = channels_last(upstream_gradient(case, case.arguments()).to("cuda", torch.bfloat16))
    first, *others = (case.arguments("cuda", torch.bfloat16, channels_last) for _ in range(7))
    expected, found = results(case, case.ours, first, gradient), []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for index, arguments in enumerate(others):
        with torch.cuda.stream(streams[index % 2]):
            found.append(results(case, case.ours, arguments, gradient))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, [expected] * len(found), rtol=0, atol=0)


@pytest.mark.parametrize("case", [case for case in TINY if len(case.tensors()) > 1], ids=str)
@pytest.mark.cuda
def test_arguments_on_two_devices(case):
    op, first = ("causal_conv1d_fn", "x") if case.name == "causal_conv1d" else (case.name, "input")
    for stray in case.tensors():
        arguments = case.arguments("cuda")
        arguments[stray] = arguments[stray].detach().cpu()
        with pytest.raises(RuntimeError, match=rf"{op}: expected \w+ on .* like {first}, got"):
            case.ours(**arguments, **case.keywords())


@tiny
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_gpu_that_is_not_the_current_one(case):
    assert check(case, "cuda:1", torch.float32)["output"].device == torch.device("cuda:1")


@pytest.mark.parametrize("case", [case for case in TINY if "weight" in case.tensors()], ids=str)
def test_differentiable_gradient_of_a_parameter_that_also_feeds_the_input(case, device):
    found = []
    for function in (case.ours, case.stock):
        arguments = case.arguments(device)
        weight = arguments["weight"]
        arguments["input"] = arguments["input"] + weight.square().mean()
        loss = function(**arguments, **case.keywords()).square().sum()
        found.append(torch.autograd.grad(loss, weight, create_graph=True))
    torch.testing.assert_close(*found)
