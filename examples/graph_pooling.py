"""Strided 1d pooling in cuDNN's style, written into every second column of a buffer."""

import torch
import torch.nn.functional as F

import torch_ext.graph as cudnn


def main(device: str) -> None:
    x = torch.randn(2, 8, 100, device=device)
    buffer = torch.zeros(2, 8, 100, device=device)
    out = buffer[:, :, ::2]

    graph = cudnn.pygraph(compute_data_type=cudnn.data_type.FLOAT)
    source = graph.tensor_like(x)
    pooled = graph.avg_pool(source, kernel_size=3, stride=2, padding=1)
    pooled.set_output(True).set_stride(out.stride())
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans()

    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
    graph.execute({source: x, pooled: out}, workspace)
    torch.testing.assert_close(out, F.avg_pool1d(x, 3, 2, 1))
    assert not buffer[:, :, 1::2].any()
    print(f"The result, of dim {pooled.get_dim()}, matches PyTorch's.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
