"""A model with its input, as the commands `explain` and `bench` take them."""

import argparse
import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    device: str
    infers: bool = False
    shape: tuple[int, ...] = (3, 224, 224)  # of one sample
    channels_last: bool = True
    dtype: torch.dtype | None = None  # for autocast; by default bf16 on a GPU and none on a CPU
    options: Mapping[str, object] = field(default_factory=dict)  # for the model's constructor

    @classmethod
    def of(cls, arguments: argparse.Namespace, default_batch: int | None = None) -> "Workload":
        device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device == "cuda" and not torch.cuda.is_available():
            raise SystemExit("torch_ext: expected a GPU for --device cuda, got none")
        return cls(
            arguments.model,
            arguments.batch or default_batch or (128 if device == "cuda" else 8),
            device,
            arguments.inference,
            arguments.shape or (3, arguments.size, arguments.size),
            not arguments.channels_first,
            _DTYPES.get(arguments.dtype),
        )

    def create(self) -> tuple[Module, Tensor]:
        model = self._model().to(self.device).train(not self.infers)
        input = torch.randn(self.batch, *self.shape, device=self.device)
        if self.channels_last and input.dim() == 4:
            for tensor in model.parameters():  # `model.to` would refuse those of five dimensions
                if tensor.dim() == 4:
                    tensor.data = tensor.data.to(memory_format=torch.channels_last)
            input = input.to(memory_format=torch.channels_last)
        return model, input

    def autocast(self) -> torch.autocast:
        dtype = self.dtype or (torch.bfloat16 if self.device == "cuda" else torch.float32)
        is_lower = dtype is not torch.float32
        return torch.autocast(self.device, dtype if is_lower else None, enabled=is_lower)

    def _model(self) -> Module:
        path, _, name = self.model.partition(":")
        if name:
            sys.path.insert(0, os.getcwd())
            module = importlib.import_module(path.removesuffix(".py").replace("/", "."))
            model = getattr(module, name)(**self.options)
            if not isinstance(model, Module):
                raise TypeError(
                    f"expected it to return a torch.nn.Module, got {type(model).__name__}"
                )
            return model
        with contextlib.suppress(ImportError):
            if (timm := importlib.import_module("timm")).is_model(path):
                return timm.create_model(path, **self.options)  # type: ignore[no-any-return]
        with contextlib.suppress(ImportError):
            if path in (models := importlib.import_module("torchvision.models")).list_models():
                return models.get_model(path, **self.options)  # type: ignore[no-any-return]
        raise SystemExit(
            "torch_ext: expected package.module:function, or a model of timm or torchvision with "
            f"that package installed, got {path!r}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a name that timm or torchvision knows, or package.module:function that makes a model"
    parser.add_argument("model", metavar="MODEL", help=meaning)
    parser.add_argument("--batch", type=_positive, help="bench's default: 128 on a GPU, 8 on a CPU")
    parser.add_argument("--size", type=_positive, default=224, help="of the images")
    parser.add_argument(
        "--shape", type=_shape, help="of one sample, if no RGB image: such as 80,400"
    )
    meaning = "under autocast; default: bf16 on a GPU, fp32 on a CPU"
    parser.add_argument("--dtype", type=str.lower, choices=_DTYPES, help=meaning)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--inference", action="store_true", help="in place of training")
    parser.add_argument("--channels-first", action="store_true")


@contextlib.contextmanager
def failing_politely(workload: Workload) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SystemExit(
            f"torch_ext: out of memory at --batch {workload.batch}; lower it"
        ) from None
    except Exception as error:
        shape = [workload.batch, *workload.shape]
        raise SystemExit(
            f"torch_ext: {workload.model} could not be made or run on an input of shape {shape} "
            f"(see --shape and --dtype). {type(error).__name__}: {error}"
        ) from None


def _positive(text: str) -> int:
    if not text.strip().isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, re.split(r"\s*[,x ]\s*", text.strip("()[], "))))
