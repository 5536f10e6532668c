"""`torch.compile(model, backend="torch_ext")`. The compiler's private names are used only here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from torch_ext import _compile_cache, _lowerings
from torch_ext.fusion._dynamo import fused_run, rewrite, stock_run


def example_of(value: object) -> torch.Tensor | None:
    """The fake that Dynamo traced a node with, if it stands for a plain tensor."""
    example: Any = value.meta.get("example_value") if isinstance(value, Node) else None
    # A fake may be of Tensor's own class. So are torch.func's wrappers, and no user's subclass is.
    is_plain = isinstance(example, FakeTensor) or (
        type(example) in (torch.Tensor, torch.nn.Parameter)
        and not is_functorch_wrapped_tensor(example)
    )
    return example if is_plain and example.layout == torch.strided else None


class _Backend:
    """Rewrites Dynamo's graph to our operators, before autograd, and hands it to Inductor."""

    __name__ = "torch_ext"
    _uses_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        _compile_cache.declare_version([fused_run, stock_run])
        _lowerings.declare()
        settings = rewrite(module, example_of) | (list_mode_options(mode) if mode else {})
        settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
        self._uses_cuda_graphs |= bool(settings.get("triton.cudagraphs"))
        return compile_fx(module, inputs, config_patches=settings)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._uses_cuda_graphs:
            reset_cudagraph_trees()


backend = _Backend()
