"""Steps of Hugging Face transformers' AdamW, as a graph that updates in place."""

import torch

import torch_ext.graph as hipdnn


def main(device: str) -> None:
    param, grad = torch.randn(2, 1, 2, 3, 4, device=device)
    exp_avg, exp_avg_sq = torch.zeros(2, 1, 2, 3, 4, device=device)
    expected = param.clone()

    graph = hipdnn.pygraph(name="adamw")
    pack = {graph.tensor_like(t): t for t in (param, grad, exp_avg, exp_avg_sq)}
    params, grads, exp_avgs, exp_avg_sqs = pack
    graph.adamw(params, grads, exp_avgs, exp_avg_sqs, is_transformeradamw=True, lr=0.01)
    graph.build(hipdnn.create_handle())
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)

    for step in (1, 2, 3):  # which the graph counts too
        graph.exec(variant_pack=pack, workspace=workspace)
        first, second = 1 - 0.9**step, 1 - 0.999**step
        expected -= 0.01 * second**0.5 * grad / ((second * grad**2).sqrt() + 1e-6)
        torch.testing.assert_close([param, exp_avg], [expected, first * grad])
    print("Three steps match the formula in PyTorch.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
