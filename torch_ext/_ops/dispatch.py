"""How operators reach the dispatcher and autograd.

A public op is a composite: Python that applies an `autograd.Function` over private kernel ops. An
eager call runs that Python directly, which saves a trip through the dispatcher.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compile_cache, _library  # noqa: F401  (loading declares the kernel ops)

_REGISTRY = torch.library.Library("torch_ext", "FRAGMENT")

AUTOCAST_SOURCES = (torch.float32, torch.float16, torch.bfloat16)

in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
_is_compiling: Callable[[], bool] = torch.compiler.is_compiling
_has_torch_function: Callable[[Any], bool] = torch.overrides.has_torch_function
_is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def define_composite_op(schema: str, implementation: Callable[..., Any]) -> None:
    def composite(*arguments: Any, **keywords: Any) -> Any:
        # A compiler runs an op on fakes before it looks into its cache.
        if torch._guards.TracingContext.try_get() is not None:
            _compile_cache.declare_version()
        return implementation(*arguments, **keywords)

    _REGISTRY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _REGISTRY.impl(schema.partition("(")[0], composite, "CompositeImplicitAutograd")


def expect_one_device(op: str, arguments: Iterable[object]) -> None:
    """For fakes: one meta tensor among real ones sends a call where nothing is computed."""
    devices = {str(value.device) for value in arguments if isinstance(value, Tensor)}
    if len(devices) > 1:
        got = " and ".join(sorted(devices))
        raise RuntimeError(f"torch_ext.{op}: expected all tensors on one device, got {got}")


def kernel_op(public_name: str, name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a private op of the compiled libraries its fake, and returns a way to call it."""

    def checked_fake(*arguments: Any) -> Any:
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


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python preamble, which only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return,unused-ignore]


def is_traced(*tensors: Any) -> bool:
    """Whether something is recording calls, and should see the public op."""
    return _is_compiling() or _has_torch_function(tensors) or _is_jit_tracing()


def expect_tensors(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            got = type(value).__name__
            raise TypeError(f"torch_ext.{op}: expected {name} to be a tensor, got {got}")


def expect_out(op: str, out: Tensor, shape: Sequence[int], like: Tensor) -> None:
    for name, expected, got in (
        ("of shape", list(shape), list(out.shape)),
        ("to be", like.dtype, out.dtype),
        ("on", like.device, out.device),
    ):
        if expected != got:
            message = f"expected out {name} {expected}, got {got}".replace("torch.", "")
            raise RuntimeError(f"torch_ext.{op}: {message}")


def expect_no_gradient_with_out(op: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise RuntimeError(
            f"torch_ext.{op}: expected no argument to require a gradient when out is given, got "
            "one that does; drop out, or call under torch.no_grad()"
        )


def copy_to_out(op: str, result: Tensor, out: Tensor) -> Tensor:
    """Serves `out=` on devices where stock PyTorch computed the result."""
    expect_no_gradient_with_out(op, result, out)
    expect_out(op, out, result.shape, result)
    return out.copy_(result)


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
