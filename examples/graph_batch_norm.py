"""Batch norm training in hipDNN's style, through raw addresses."""

import torch

import torch_ext.graph as hipdnn


def main(device: str) -> None:
    x = torch.randn(4, 16, 56, 56, device=device)
    scale, bias, mean, var = torch.rand(4, 1, 16, 1, 1, device=device)
    stock_mean, stock_var = mean.flatten().clone(), var.flatten().clone()

    handle = hipdnn.create_handle()
    graph = hipdnn.pygraph(handle=handle, io_data_type=hipdnn.data_type.FLOAT, name="norm")
    inputs = {graph.tensor_like(t): t for t in (x, scale, bias, mean, var)}
    epsilon, momentum = (graph.tensor([1, 1, 1, 1]).set_value(value) for value in (1e-5, 0.1))
    X, SCALE, BIAS, MEAN, VAR = inputs
    results = graph.batchnorm(X, SCALE, BIAS, MEAN, VAR, epsilon, momentum)
    for result in results:
        result.set_output(True)
    graph.build(handle)
    print(graph)

    # The next running statistics go where the previous ones are.
    y, saved_mean, saved_inv_variance = map(torch.empty_like, (x, mean, var))
    outputs = dict(zip(results, (y, saved_mean, saved_inv_variance, mean, var), strict=True))
    pack = {key: t.data_ptr() for key, t in (inputs | outputs).items()}
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=device)
    graph.exec(variant_pack=pack, workspace=workspace.data_ptr())
    hipdnn.destroy_handle(handle)

    parameters = scale.flatten(), bias.flatten(), stock_mean, stock_var
    stock = torch.native_batch_norm(x, *parameters, True, 0.1, 1e-5)
    found = [t.squeeze() for t in outputs.values()]
    torch.testing.assert_close(found, [*stock, stock_mean, stock_var])
    print("All five results match PyTorch's.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
