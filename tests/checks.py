"""Compares an operator, element by element, with stock PyTorch in float64."""

import collections
import contextlib
from dataclasses import dataclass, field

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]

# Multiprocessors, shared bytes a block, compute capability and blocks in a cluster.
H100, RTX_4090 = (132, 232448, 90, 8), (128, 101376, 89, 1)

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
def _ops_called(prefix, name_of=None):
    called, activities = collections.Counter(), [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=bool(name_of)) as profile:
        yield called
    for event in profile.events():
        caller = getattr(event.cpu_parent, "name", "")
        if event.name.startswith(prefix) and not caller.startswith("aten::"):
            name = name_of(event) if name_of else event.name
            called[name.partition("::")[2].rstrip("_")] += 1


def kernel_ops():
    """Yields a counter that afterwards holds the calls of our kernel ops."""
    return _ops_called("torch_ext::_")


def stock_ops(name_of=None):
    """Likewise for PyTorch's outermost ops. One that works in place counts as its twin."""
    return _ops_called("aten::", name_of)


def assert_close(ours, exact, stock=None, name="result", roundings=1, dtype=None, slack=0.0):
    """Allows one rounding of each element, plus twice stock's worst error in the same dtype.

    Stock's error counts within limits: by luck it can be none, and in places it is plain wrong.
    Those limits grow with the `roundings` of a result that passes through several layers. `slack`
    is what each element may be off besides, and `dtype` what `ours` was computed in.
    """
    limits = torch.finfo(dtype or ours.dtype)
    eps = limits.eps
    ours, exact = ours.detach().to(exact.device, torch.float64), exact.detach().double()
    assert ours.shape == exact.shape, f"{name}: shape {ours.shape} for {exact.shape}"
    is_finite = exact.isfinite()
    torch.testing.assert_close(ours[~is_finite], exact[~is_finite], equal_nan=True, msg=name)
    if not is_finite.any():
        return
    miss, exact = (ours - exact).where(is_finite, 0), exact.where(is_finite, 0)
    scale = exact.abs().max().item()

    # Sums round in fp32. In float64 stock is the reference, so its own error cannot be seen.
    unit = (512 * eps if eps < 1e-10 else 16 * torch.finfo(torch.float32).eps) * roundings**2
    if stock is None:
        error = max(eps * roundings / 4, 16 * unit) * scale
        usual_error, floor = eps * roundings / 4 * exact.square().mean().sqrt(), unit * scale
    else:
        # A result that cancels keeps the errors of its terms, which are near 1 in the tests.
        size = max(scale, 1)
        most, floor = max(2 * eps * roundings**2, 64 * unit) * size, unit * size
        errors = (stock.detach().to(exact) - exact).nan_to_num(0, 0, 0).abs().clamp(max=most)
        error, usual_error = max(errors.max().item(), floor), errors.square().mean().sqrt()
    slack = slack + limits.tiny * eps + torch.zeros_like(exact)
    is_wrong = ~(miss.abs() <= eps * exact.abs() + 2 * error + slack)
    assert not is_wrong.any(), (
        f"{name}: {int(is_wrong.sum())} of {exact.numel()} elements are wrong, by up to "
        f"{miss[is_wrong].abs().max():.3g} where {2 * error:.3g} is allowed and the largest is {scale:.3g}"
    )

    # In 16 bits, that could hide a result whose every element is a little too large or too small.
    # Roundings cancel in the gain, and such an error does not.
    power, excess = exact.square().sum(), (miss * exact).sum().abs()
    chance = ((3 * usual_error + slack) * exact).norm() + 2 * floor * exact.abs().sum()
    assert excess <= 0.008 * power + chance, f"{name}: too large or small by {excess / power:.2%}"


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


def references(case, arguments, dtype):
    """An upstream gradient, and stock's results for it in float64 and in the arguments' dtype."""
    gradient = upstream_gradient(case, arguments).to(dtype)
    exact = results(case, case.stock, copies(arguments, "cpu", torch.float64), gradient.double())
    return gradient, exact, results(case, case.stock, copies(arguments, "cpu"), gradient)


def check(case, device, dtype, layout=None, function=None, arguments=None, roundings=1):
    """Checks everything that one call computes, and that it leaves its inputs alone."""
    arguments = arguments or case.arguments(device, dtype, layout)
    before = copies(arguments, "cpu")
    gradient, exact, stock = references(case, before, dtype)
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
