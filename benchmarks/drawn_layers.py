"""The layers that bench_corners draws from. No other benchmark has their models or their sizes."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

IMAGE_MODELS = """
    ghostnetv2_100 mnasnet_100 tinynet_a fbnetv3_b xception41 inception_v4 nasnetalarge dpn68
    res2net50_26w_4s seresnext26d_32x4d resnet50_gn poolformer_s12 convnextv2_atto fastvit_t8
    inception_next_tiny edgenext_small efficientvit_b1 focalnet_tiny_srf
"""
IMAGE_SIZES = (161, 161), (257, 193), (331, 331)
LENGTHS = 93, 375, 999, 2571
VOLUMES = (13, 41, 41), (9, 21, 21), (23, 27, 31)


class Window(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: int = 1

    @classmethod
    def centred(cls, rank: int, kernel: int, stride: int = 1, dilation: int = 1) -> "Window":
        return cls((kernel,) * rank, (stride,) * rank, (kernel // 2 * dilation,) * rank, dilation)

    @classmethod
    def of(cls, layer: Any) -> "Window":
        values = layer.kernel_size, layer.stride, layer.padding, getattr(layer, "dilation", 1)
        kernel, stride, padding, dilation = map(nn.modules.utils._pair, values)
        return cls(kernel, stride, padding, dilation[0])

    def __str__(self) -> str:
        kernel = "x".join(map(str, self.kernel))
        return f"k{kernel} s{self.stride[-1]} p{self.padding[-1]} d{self.dilation}"


class Layer(NamedTuple):
    operator: str
    shape: tuple[int, ...]  # of one sample
    window: Window | None = None
    units: int = 0  # filters, groups or hidden ones


def _describe(module: Any, shape: tuple[int, ...]) -> Layer | None:
    name = type(module).__name__
    if isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1:
        return Layer("depthwise 2d", shape, Window.of(module), module.out_channels)
    if isinstance(module, nn.BatchNorm2d):
        return Layer("batch norm", shape)
    if isinstance(module, nn.LayerNorm):
        is_of_channels = name == "LayerNorm2d"
        return Layer("layer norm of channels" if is_of_channels else "layer norm", shape)
    if isinstance(module, nn.GroupNorm):
        return Layer("group norm", shape, units=module.num_groups)
    if isinstance(module, nn.AvgPool2d):
        return Layer("average pooling", shape, Window.of(module))
    if isinstance(module, nn.AdaptiveAvgPool2d):
        return Layer("average pooling", shape)
    if isinstance(module, nn.MaxPool2d):
        return Layer("max pooling", shape, Window.of(module))
    if name in ("SEModule", "SqueezeExcite"):
        return Layer("squeeze-excite", shape, units=len(next(module.parameters())))
    if name == "GlobalResponseNorm":
        return Layer("response norm", (shape[-1], *shape[:-1]) if module.channel_dim < 0 else shape)
    return None


def _without_weights(name: str) -> nn.Module:
    with contextlib.suppress(RuntimeError), torch.device("meta"):  # some work out sizes in tensors
        return timm.create_model(name)  # type: ignore[no-any-return]
    return timm.create_model(name).to("meta")  # type: ignore[no-any-return]


def _image_layers() -> list[Layer]:
    found: list[Layer | None] = []

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            found.append(_describe(module, tuple(inputs[0].shape[1:])))

    models = list(map(_without_weights, IMAGE_MODELS.split()))
    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(note):
        for model, size in itertools.product(models, IMAGE_SIZES):
            with contextlib.suppress(RuntimeError):  # a few refuse some sizes, part of the way
                model.eval()(torch.empty(2, 3, *size, device="meta"))
    return list(filter(None, found))


def _sequence_layers(length: int) -> Iterator[Layer]:
    def depthwise(channels: int, *window: int) -> Layer:
        return Layer("depthwise 1d", (channels, length), Window.centred(1, *window), channels)

    yield from (depthwise(c, k) for c, k in [(144, 31), (176, 9), (384, 17)])  # Conformers
    yield from (depthwise(256, k) for k in (11, 33, 51))  # QuartzNet and Citrinet
    yield from (depthwise(384, 3, 1, dilation) for dilation in (2, 16))  # temporal networks
    yield depthwise(320, 5, 2)
    for channels in (80, 144, 1536):  # speech models
        yield Layer("batch norm", (channels, length))
        yield Layer("instance norm", (channels, length))
    for channels, kernel in [(21, 25), (137, 13), (370, 75)]:  # forecasters' moving averages
        yield Layer("average pooling", (channels, length), Window.centred(1, kernel))
    for width in (576, 896, 2560):  # small language models
        yield Layer("RMS norm", (length, width))
        yield Layer("causal conv1d", (2 * width, length))


def _volume_layers(size: tuple[int, int, int]) -> Iterator[Layer]:
    for channels in (54, 108, 216):  # X3D
        for stride in (1, 2):
            window = Window((3, 3, 3), (1, stride, stride), (1, 1, 1))
            yield Layer("depthwise 3d", (channels, *size), window, channels)
        yield Layer("batch norm", (channels, *size))
    for channels in (24, 48):  # segmentation networks
        yield Layer("depthwise 3d", (channels, *size), Window.centred(3, 5), channels)
        yield Layer("instance norm", (channels, *size))
        yield Layer("average pooling", (channels, *size), Window.centred(3, 3, 2))
    for channels in (2880, 5760):  # smaller gated blocks than SANA's
        yield Layer("gated convolution", (channels, *size[1:]))


def distinct_layers() -> list[Layer]:
    others = *map(_sequence_layers, LENGTHS), *map(_volume_layers, VOLUMES)
    return sorted(set(itertools.chain(_image_layers(), *others)), key=str)
