"""Chooses between our dense convolutions and cuDNN's with separate norms.

Ours save passes over the images and cuDNN's multiply faster, so ours win with a small weight.
"""

from typing import NamedTuple

from torch import Tensor

from torch_ext._ops import dispatch
from torch_ext._ops import pointwise_kernels as kernels


class _Limits(NamedTuple):
    """Numbers of elements."""

    images: int  # on the wide side
    weight: int


# Under these a training step waits for the host, to which one run costs less than its parts. Once
# it is replayed or compiled, only its launches are left to save.
_TINY, _TINY_REPLAYED = _Limits(images=2**21, weight=2**20), _Limits(images=2**19, weight=2**18)


class Neighbours(NamedTuple):
    norm_before: bool
    gate_before: bool
    norm_after: bool
    trains: bool  # either norm does
    is_replayed: bool = False  # the step that they are all part of


def widens_thinly(input: Tensor, weight: Tensor, stride: int) -> bool:
    """Forward alone, the thin kernels stay ahead on more channels, given enough pixels."""
    outputs, inputs = weight.shape[:2]
    is_large = dispatch.size_hint(input.numel()) >= 2**22
    return is_large and stride == 1 and kernels.is_thin(inputs, outputs, kernels.MOST_WIDENED)


def beats_cudnn(
    pixels: int, inputs: int, outputs: int, stride: int, beside: Neighbours, differentiates: bool
) -> bool:
    """`pixels` are the output's."""
    if not beside.trains:
        return beside.norm_after and not differentiates and _infers_faster(pixels, inputs, outputs)
    narrow, wide = sorted((inputs, outputs))
    if _is_stem(inputs, outputs):
        return True
    tiny = _TINY_REPLAYED if beside.is_replayed else _TINY
    if pixels * wide < tiny.images and narrow * wide <= tiny.weight:
        return True
    if not _is_aligned(inputs, outputs):
        return False
    if stride > 1:
        return wide <= 128
    hosts_wide_side = beside.norm_before if outputs <= inputs else beside.norm_after
    if hosts_wide_side and kernels.is_thin(narrow, wide):
        return True

    # The tiled kernels gain only on images that are too large for L2.
    if narrow <= 64 and wide <= 256 and pixels * wide >= 2**26:
        return True
    most_outputs = 128 if beside.norm_before else 64 if beside.gate_before else 0
    return outputs <= min(most_outputs, inputs // 4) and pixels * wide >= 2**24


def _infers_faster(pixels: int, inputs: int, outputs: int) -> bool:
    if _is_stem(inputs, outputs):
        return True
    # A block takes its input's channels in turn, so many of them need many blocks to hide that.
    most_inputs = 768 if outputs <= 128 and pixels >= 2**16 else 256
    return _is_aligned(inputs, outputs) and inputs <= most_inputs and outputs <= 1024


def _is_stem(inputs: int, outputs: int) -> bool:
    return inputs <= kernels.MOST_STEM_CHANNELS and outputs % kernels.CHUNK == 0


def _is_aligned(inputs: int, outputs: int) -> bool:
    return inputs % kernels.CHUNK == outputs % kernels.CHUNK == 0
