"""How operators reach the dispatcher.

A public op is a composite: Python that makes a step and runs it, on private kernel ops.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from torch_ext import _compile_cache, _library, _lowerings  # noqa: F401  (loading declares the kernel ops)

_REGISTRY = torch.library.Library("torch_ext", "FRAGMENT")

AUTOCAST_SOURCES = (torch.float32, torch.float16, torch.bfloat16)

# As in csrc/common/dtype.h.
DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}

_ORDINARY = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor

_in_functorch: Callable[[], bool] = torch._C._are_functorch_transforms_active
_is_compiling: Callable[[], bool] = torch.compiler.is_compiling
_has_torch_function: Callable[[Any], bool] = torch.overrides.has_torch_function
_is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def define_composite_op(schema: str, implementation: Callable[..., Any]) -> object:
    def composite(*arguments: Any, **keywords: Any) -> Any:
        # A compiler runs an op on fakes before it looks into its cache.
        if torch._guards.TracingContext.try_get() is not None:
            _compile_cache.declare_version()
            if "torch._inductor.lowering" in sys.modules:  # which other compilers can do without
                _lowerings.declare()
        return implementation(*arguments, **keywords)

    _REGISTRY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    name = schema.partition("(")[0]
    _REGISTRY.impl(name, composite, "CompositeImplicitAutograd")
    return getattr(torch.ops.torch_ext, name.partition(".")[0])


def expect_one_device(op: str, arguments: Iterable[object]) -> None:
    """For fakes: one meta tensor among real ones sends a call where nothing is computed."""
    devices = {str(value.device) for value in arguments if isinstance(value, Tensor)}
    if len(devices) > 1:
        got = " and ".join(sorted(devices))
        raise RuntimeError(f"torch_ext.{op}: expected all tensors on one device, got {got}")


def kernel_op(public_name: str, name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a private op of the compiled libraries its fake, and returns a way to call it."""

    def checked_fake(*arguments: Any) -> Any:
        if arguments[0] is None:  # which the dispatcher lets through as an undefined tensor
            expect_tensors(public_name, input=None)
        expect_one_device(public_name, arguments)
        return fake(*arguments)

    torch.library.register_fake(f"torch_ext::{name}", checked_fake, lib=_REGISTRY)
    _REGISTRY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops.torch_ext, name).default.op  # the binding, without its Python wrapper

    def call(*arguments: Any) -> Any:
        try:
            return op(*arguments)
        except RuntimeError as error:
            # Batch-size finders look for this type and these words.
            if "out of memory on cuda" in str(error):
                raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
            raise

    return call


def in_func_transform() -> bool:
    """Of `torch.func`, or forward-mode differentiation."""
    return _in_functorch() or forward_ad._current_level >= 0


def is_traced(*tensors: object) -> bool:
    """Whether something is recording calls, and should see the public op."""
    if _is_compiling() or _is_jit_tracing():
        return True
    return _has_torch_function(tensors) and not _only_sets_the_device(tensors)


def _only_sets_the_device(tensors: Sequence[object]) -> bool:
    """`torch.set_default_device` works through a mode, as tracers do."""
    modes = torch.overrides._get_current_function_mode_stack()
    plain = Tensor, torch.nn.Parameter
    overriding = (t for t in tensors if type(t) not in plain and hasattr(t, "__torch_function__"))
    return all(isinstance(mode, DeviceContext) for mode in modes) and next(overriding, None) is None


def are_ordinary(*tensors: Tensor | None) -> bool:
    """Not sharded, quantized, nested or sparse, as those of a stock linear layer or norm may be."""
    for one in tensors:
        if one is not None and (
            type(one) not in _ORDINARY or one.is_nested or one.layout is not torch.strided
        ):
            return False
    return True


def expect_tensors(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            got = type(value).__name__
            raise TypeError(f"torch_ext.{op}: expected {name} to be a tensor, got {got}")


def expect_tensors_or_none(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, Tensor):
            expect_tensors(op, **{name: value})


def expect_out(
    op: str, out: Tensor, shape: Sequence[int], like: Tensor, argument: str = "out"
) -> None:
    for name, expected, got in (
        ("of shape", list(shape), list(out.shape)),
        ("to be", like.dtype, out.dtype),
        ("on", like.device, out.device),
    ):
        if expected != got:
            message = f"expected {argument} {name} {expected}, got {got}".replace("torch.", "")
            raise RuntimeError(f"torch_ext.{op}: {message}")


def expect_no_gradient_with_out(op: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(
            f"torch_ext.{op}: expected no argument to require a gradient when out is given, got "
            "one that does; drop out, or call under torch.no_grad()"
        )


def copy_to_out(op: str, result: Tensor, out: Tensor) -> Tensor:
    """Serves `out=` where the result could not be written there at once."""
    expect_no_gradient_with_out(op, result, out)
    expect_out(op, out, result.shape, result)
    try:
        return out.copy_(result)
    except RuntimeError as error:
        raise RuntimeError(
            f"torch_ext.{op}: expected an out that can be written: {error}"
        ) from None


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast lowers to on the tensor's device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if device is not None and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def zeros_for(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A leaf to differentiate by, in the place of a tensor whose values do not matter."""
    zero = torch.zeros((), dtype=like.dtype, device=like.device, requires_grad=True)
    return zero.expand(like.shape if shape is None else shape)


def is_known(condition: bool) -> bool:
    """Whether it holds for every size that a compiled graph may get."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def size_hint(size: int | torch.SymInt) -> int:
    """For a choice that is right at any size, so that a compiled graph can keep it."""
    return size if isinstance(size, int) else int(size.node.hint or 8)


def call_op(name: str, out: Tensor | None, *arguments: object, **keywords: object) -> Tensor:
    """Calls a public op, or the twin that writes into `out`."""
    if out is not None:
        getattr(torch.ops.torch_ext, f"_{name}_into")(out, *arguments, **keywords)
        return out
    result: Tensor = getattr(torch.ops.torch_ext, name)(*arguments, **keywords)
    return result


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """A module's `__getattr__` is slow enough to show in a step, so its table comes first."""
    table = layer._parameters
    if "weight" in table and "bias" in table:
        return table["weight"], table["bias"]
    return layer.weight, layer.bias
