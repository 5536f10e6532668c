"""Average pooling, with fixed and with adaptive windows."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._library import covers
from torch_ext._ops import dispatch
from torch_ext._ops.arguments import Size, integers
from torch_ext._ops.avg_pool_geometry import (
    Geometry,
    Window,
    geometry,
    read_window,
    stock_arguments,
)
from torch_ext._ops.layout import empty_in_format, is_channels_last


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.avg_pool1d` of (N, C, L) or (C, L), with any strides.

    A `stride` of None or 0 is the kernel size. `out` receives the result, whatever its strides;
    such a call is not differentiable.
    """
    window = read_window("avg_pool1d", 1, kernel_size, stride, padding)
    return _call("avg_pool1d", out, input, *window, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.avg_pool2d` of (N, C, H, W) or (C, H, W); `stride` and `out` as for `avg_pool1d`."""
    window = read_window("avg_pool2d", 2, kernel_size, stride, padding)
    if divisor_override is not None:
        (divisor_override,) = integers("avg_pool2d", "divisor_override", divisor_override, 1)
    return _call("avg_pool2d", out, input, *window, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Tensor, output_size: Size, *, out: Tensor | None = None) -> Tensor:
    """`F.adaptive_avg_pool1d`; `out` as for `avg_pool1d`."""
    op = "adaptive_avg_pool1d"
    return _call(op, out, input, integers(op, "output_size", output_size, 1))


def adaptive_avg_pool2d(
    input: Tensor, output_size: int | Sequence[int | None], *, out: Tensor | None = None
) -> Tensor:
    """`F.adaptive_avg_pool2d`, where a size of None is the input's; `out` as for `avg_pool1d`."""
    op = "adaptive_avg_pool2d"
    if isinstance(output_size, (tuple, list)) and len(output_size) == 2:
        output_size = [
            input.size(d - 2) if size is None else size for d, size in enumerate(output_size)
        ]
    return _call(op, out, input, integers(op, "output_size", output_size, 2))


def plan(
    source: Tensor, target: Tensor, window: Window, backward: bool, limits: Sequence[int] = ()
) -> dict[str, Any]:
    """The kernels and workspace of one direction of a call; `limits` as for depthwise's `plan`."""
    return dict(
        json.loads(torch.ops.torch_ext._pool_plan(source, target, window, backward, limits))
    )


def _call(op: str, out: Tensor | None, input: Tensor, *arguments: Any) -> Tensor:
    if not dispatch.is_traced(input):
        if type(input) is Tensor:
            return _pool(op, _remembered_geometry, out, input, *arguments)
        return _pool(op, geometry, out, input, *arguments)  # its sizes may be symbolic
    if out is not None:
        getattr(torch.ops.torch_ext, f"_{op}_into")(out, input, *arguments)
        return out
    result: Tensor = getattr(torch.ops.torch_ext, op)(input, *arguments)
    return result


def _pool(
    op: str, work_out: Callable[..., Geometry], out: Tensor | None, input: Tensor, *arguments: Any
) -> Tensor:
    if type(input) is not Tensor:
        dispatch.expect_tensors(op, input=input)
    shape, window, is_batched = work_out(op, input.shape, *arguments)
    if not covers(input):
        stock: Tensor = getattr(F, op)(input, *stock_arguments(window, shape, arguments))
        return stock if out is None else dispatch.copy_to_out(op, stock, out)
    if out is not None:
        dispatch.expect_tensors(op, out=out)
        dispatch.expect_no_gradient_with_out(op, input, out)
        dispatch.expect_out(op, out, shape, input)
        _kernel(input, out, window, False)
        torch.autograd.graph.increment_version(out)
        return out
    channels_last = is_batched and is_channels_last(input)
    arguments = input, shape, channels_last, window, False
    if dispatch.in_func_transform():
        return _TransformablePool.apply(*arguments)  # type: ignore[no-any-return]
    return _apply(*arguments) if dispatch.needs_gradient(input) else _run(*arguments)


def _run(
    source: Tensor, shape: Sequence[int], channels_last: bool, window: Window, backward: bool
) -> Tensor:
    target = empty_in_format(source, shape, channels_last)
    _kernel(source, target, window, backward)
    return target


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, _, channels_last, window, backward = inputs
    ctx.reverse = source.shape, channels_last, window, not backward


class _Pool(torch.autograd.Function):
    """Pooling is linear: each direction is the other's derivative, and neither saves a tensor."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _run(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        apply: Any = _apply if torch.is_grad_enabled() else _run
        apply = _TransformablePool.apply if dispatch.in_func_transform() else apply
        return apply(*grad_outputs, *ctx.reverse), None, None, None, None


class _TransformablePool(_Pool):
    """The form that torch.func needs. It is not the only one because it is slower to apply."""

    setup_context = staticmethod(_save)

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _run(*inputs)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> Any:
        source, shape, *others = inputs
        joined = source.movedim(in_dims[0], 0).flatten(0, 1)
        result = _TransformablePool.apply(joined, (joined.size(0), *shape[1:]), *others)
        return result.unflatten(0, (info.batch_size, shape[0])), 0


_apply = dispatch.direct_apply(_Pool)
_kernel = dispatch.kernel_op("avg_pool", "_pool", lambda *_: None)
_remembered_geometry = functools.lru_cache(maxsize=1024)(geometry)


def _define(op: str, arguments: str) -> None:
    call = functools.partial(_pool, op, geometry)

    def into(*arguments: Any) -> None:
        call(*arguments)

    dispatch.define_composite_op(
        f"{op}(Tensor input, {arguments}) -> Tensor", functools.partial(call, None)
    )
    dispatch.define_composite_op(
        f"_{op}_into(Tensor(a!) result, Tensor input, {arguments}) -> ()", into
    )


def _define_ops() -> None:
    for axes, size, more in ((1, "int[1]", ""), (2, "SymInt[2]", ", int? divisor_override=None")):
        window = f"int[{axes}] kernel_size, int[{axes}] stride=[], int[{axes}] padding=0"
        options = f"bool ceil_mode=False, bool count_include_pad=True{more}"
        _define(f"avg_pool{axes}d", f"{window}, {options}")
        _define(f"adaptive_avg_pool{axes}d", f"{size} output_size")


_define_ops()
