"""An NHWC fp16 depthwise 3x3 with bias on CuPy arrays, or on NumPy ones without a GPU."""

import importlib
import importlib.util

import torch
import torch.nn.functional as F
from torch.utils.dlpack import from_dlpack

import torch_ext.graph as cudnn


def main(device: str) -> None:
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    shapes = (8, 56, 56, 64), (64, 3, 3, 1), (1, 1, 1, 64), (8, 56, 56, 64)
    nhwc = [xp.random.standard_normal(shape).astype("float16") for shape in shapes]
    x, weight, bias, y = (array.transpose(0, 3, 1, 2) for array in nhwc)  # graphs count in NCHW

    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.HALF, intermediate_data_type=cudnn.data_type.FLOAT
    )
    X, W, B = map(graph.tensor_like, (x, weight, bias))
    Y = graph.bias(graph.conv_fprop(X, W, padding=[1, 1]), B).set_output(True)
    graph.build([cudnn.heur_mode.A])
    graph.autotune()
    print(graph)

    graph.execute({X: x, W: weight, B: bias, Y: y}, xp.empty(graph.get_workspace_size(), "uint8"))
    x, weight, bias, y = (from_dlpack(array).cpu() for array in (x, weight, bias, y))
    expected = F.conv2d(x.float(), weight.float(), bias.flatten().float(), padding=1, groups=64)
    torch.testing.assert_close(y, expected.half())
    print("The result matches PyTorch's.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() and importlib.util.find_spec("cupy") else "cpu")
