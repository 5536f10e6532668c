"""Compares an operator, element by element, with stock PyTorch in float64."""

import collections
import contextlib
from dataclasses import dataclass, field

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]

# Multiprocessors, shared bytes a block and compute capability.
H100, RTX_4090 = (132, 232448, 90), (128, 101376, 89)

# Where an activation's derivative jumps, and so where one rounding may flip a gradient.
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}


def short(value):
    return str(value).removeprefix("torch.")


@dataclass
class Case:
    """One call. An operator's subclass gives `name`, `ours`, `stock` and `tensors`."""

    shape: tuple
    options: dict = field(default_factory=dict)

    images = ("input", "grad_output")  # the arguments that a memory format applies to
    buffers = ()  # the arguments that a call updates, and that have no gradient

    @property
    def op(self):
        return getattr(torch.ops.torch_ext, self.name)

    def __str__(self):
        settings = [f"{key}={value}" for key, value in self.options.items()]
        return "-".join([self.name, "x".join(map(str, self.shape)), *settings]).replace(" ", "")

    def keywords(self):
        """The options that the function itself takes."""
        return self.options

    def kinks(self, arguments):
        """Where the derivative jumps, and the values that may lie there: one for each output."""
        keywords = dict(self.keywords())
        return KINKS.get(keywords.pop("activation", None), []), self.stock(**arguments, **keywords)

    def arguments(self, device="cpu", dtype=torch.float64, layout=None):
        """Fresh leaves. `layout` is one function for the images, or a dict of them by name."""
        return {
            name: arrange(self, name, tensor.to(device, dtype, copy=True), layout).requires_grad_(
                name not in self.buffers
            )
            for name, tensor in self.tensors().items()
        }


def arrange(case, name, tensor, layout):
    if not isinstance(layout, dict):
        layout = dict.fromkeys(case.images if layout else (), layout)
    return layout[name](tensor) if name in layout else tensor


def noise(*shape, seed):
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


@contextlib.contextmanager
def poisoned_allocations():
    """In deterministic mode PyTorch fills every new tensor with NaN, those of our ops included."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def kernel_ops():
    """Yields a counter that afterwards holds the calls of our kernel ops."""
    called = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield called
    names = (event.name for event in profile.events())
    called.update(name.removeprefix("torch_ext::") for name in names if "torch_ext::_" in name)


def assert_close(ours, exact, stock=None, name="result", roundings=1):
    """Allows one rounding of each element, plus twice stock's worst error in the same dtype.

    Stock's error counts within limits: by luck it can be none, and in places it is plain wrong.
    Those limits grow with the `roundings` of a result that passes through several layers.
    """
    eps = torch.finfo(ours.dtype).eps
    ours, exact = ours.detach().to(exact.device, torch.float64), exact.detach().double()
    finite = exact[exact.isfinite()].abs()
    scale = max(finite.max().item(), 1.0) if finite.numel() else 1.0
    scale *= roundings**2
    # Sums round in fp32. In float64 stock is the reference, so its own error cannot be seen.
    least = (512 * eps if eps < 1e-10 else 16 * torch.finfo(torch.float32).eps) * scale
    most = max(2 * eps * scale, 64 * least)
    error = most
    if stock is not None and exact.numel():
        error = (stock.detach().to(exact) - exact).nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        ours,
        exact,
        rtol=eps,
        atol=2 * min(max(error, least), most),
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


def results(case, function, arguments, grad_output):
    """The output, the gradients and the buffers after one call."""
    output = function(**arguments, **case.keywords())
    leaves = {name: t for name, t in arguments.items() if t.requires_grad}
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output)
    return {
        "output": output.detach(),
        **{f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)},
        **{name: arguments[name] for name in case.buffers if name in arguments},
    }


def copies(arguments, device, dtype=None):
    return {
        name: t.detach()
        .to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        .requires_grad_(t.requires_grad)
        for name, t in arguments.items()
    }


def upstream_gradient(case, arguments, device="cpu"):
    """Random, but zero near the activation's kinks."""
    with torch.no_grad():
        kinks, values = case.kinks(copies(arguments, device, torch.float64))
    with torch.device(device):
        gradient = noise(*values.shape, seed=99)
    for kink in kinks:
        gradient[(values - kink).abs() < 0.05] = 0
    return gradient


def check(case, device, dtype, layout=None, function=None, arguments=None, roundings=1):
    """Checks everything that one call computes, and that it leaves its inputs alone."""
    arguments = arguments or case.arguments(device, dtype, layout)
    before = copies(arguments, "cpu")
    gradient = upstream_gradient(case, before).to(dtype)
    exact = results(case, case.stock, copies(before, "cpu", torch.float64), gradient.double())
    stock = results(case, case.stock, copies(before, "cpu"), gradient)
    gradient = arrange(case, "grad_output", gradient.to(device), layout)
    with poisoned_allocations():
        ours = results(case, function or case.ours, arguments, gradient)

    for name in exact:
        assert ours[name].dtype == stock[name].dtype, name
        assert_close(ours[name], exact[name], stock[name], name, roundings)
    for name in before.keys() - case.buffers:
        torch.testing.assert_close(
            arguments[name].cpu(), before[name], rtol=0, atol=0, equal_nan=True
        )
    return ours


def check_on_gpu(case, dtype, layout):
    """For tensors so large that the reference and the comparison had better run on the GPU too."""
    with torch.device("cuda"):
        arguments = case.arguments("cuda", dtype, layout)
    gradient = layout(upstream_gradient(case, arguments, "cuda").to(dtype))
    exact = results(case, case.stock, copies(arguments, "cuda", torch.float64), gradient.double())
    with poisoned_allocations():
        found = results(case, case.ours, arguments, gradient)
    for name in exact:
        assert_close(found[name], exact[name], name=name)


def message_of(call):
    """The error that a call raises, as text for a snapshot."""
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was raised")
