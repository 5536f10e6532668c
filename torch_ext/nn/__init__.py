"""Layers whose parameters and state dicts are those of their torch.nn counterparts."""

from torch_ext.nn.depthwise import DepthwiseConv2d

__all__ = ["DepthwiseConv2d"]
