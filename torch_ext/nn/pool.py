"""Average pooling layers."""

import torch
from torch import Tensor

from torch_ext._ops import avg_pool as pool
from torch_ext.nn._converted import is_patched


class AvgPool1d(torch.nn.AvgPool1d):
    """`torch.nn.AvgPool1d`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_patched(torch.nn.AvgPool1d):
            return super().forward(input)
        window = self.kernel_size, self.stride, self.padding
        return pool.avg_pool1d(input, *window, self.ceil_mode, self.count_include_pad)


class AvgPool2d(torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_patched(torch.nn.AvgPool2d):
            return super().forward(input)
        window = self.kernel_size, self.stride, self.padding
        return pool.avg_pool2d(
            input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override
        )


class AdaptiveAvgPool1d(torch.nn.AdaptiveAvgPool1d):
    """`torch.nn.AdaptiveAvgPool1d`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_patched(torch.nn.AdaptiveAvgPool1d):
            return super().forward(input)
        return pool.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d):
    """`torch.nn.AdaptiveAvgPool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_patched(torch.nn.AdaptiveAvgPool2d):
            return super().forward(input)
        return pool.adaptive_avg_pool2d(input, self.output_size)  # type: ignore[arg-type]
