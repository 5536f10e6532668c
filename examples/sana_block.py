"""Checks the gated convolution against the `GLUMBConv` layer of the diffusers package."""

import copy

import torch
from diffusers.models.transformers.sana_transformer import GLUMBConv
from torch import Tensor

import torch_ext
from torch_ext.functional import depthwise_conv2d_glu


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    layer = GLUMBConv(64, 64, expand_ratio=2.5, residual_connection=False).to(device)
    tokens = torch.randn(2, 32, 32, 64, device=device, requires_grad=True)

    def by_hand(x: Tensor) -> Tensor:
        weight, bias = layer.conv_depth.weight, layer.conv_depth.bias
        gated = depthwise_conv2d_glu(layer.conv_inverted(x), weight, bias, input_activation="silu")
        output: Tensor = layer.conv_point(gated)
        return output

    calls = {
        "diffusers": layer,
        "by hand": by_hand,
        "accelerated": torch_ext.accelerate(copy.deepcopy(layer)),
    }
    results = {}
    for name, call in calls.items():
        output = call(tokens.permute(0, 3, 1, 2))
        results[name] = output, *torch.autograd.grad(output.square().sum(), tokens)

    expected = results.pop("diffusers")
    for name, found in results.items():
        torch.testing.assert_close(found, expected)
        errors = [float((a - b).detach().abs().max()) for a, b in zip(found, expected, strict=True)]
        print(
            f"{name}: output within {errors[0]:.0e}, gradient within {errors[1]:.0e} of diffusers"
        )


if __name__ == "__main__":
    main()
