"""A training step with an installed torch_ext, for installs.sh. It needs only torch."""

import copy
from importlib.metadata import entry_points
from pathlib import Path

import torch

import torch_ext

package = Path(torch_ext.__file__).parent
assert Path(__file__).parents[1] not in package.parents and (package / "py.typed").exists()
assert callable(entry_points(group="torch_dynamo_backends")["torch_ext"].load())

device = "cuda" if torch.cuda.is_available() else "cpu"
stock = torch.nn.Sequential(
    *(torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 3, groups=8, bias=False)),
    *(torch.nn.BatchNorm2d(8), torch.nn.SiLU(), torch.nn.AvgPool2d(2)),
).to(device, torch.float64)
ours, x = torch_ext.accelerate(copy.deepcopy(stock)), torch.randn(4, 8, 10, 10).to(stock[0].weight)
for model, optimizers in ((ours, torch_ext.optim), (stock, torch.optim)):
    model(x).square().sum().backward()
    optimizers.AdamW(model.parameters(), eps=0.1).step()
torch.testing.assert_close(ours.state_dict(), stock.state_dict())

graph = torch_ext.graph.pygraph()
source, y = graph.tensor_like(x), torch.empty_like(x)
result = graph.relu(source).set_output(True)
graph.build()
graph.execute({source: x.data_ptr(), result: y})
assert torch.equal(y, x.relu())

cuda = torch_ext._library.CUDA_LIBRARY_PROBLEM or "loaded"
print(f"{package}: trained on {device} under torch {torch.__version__}. CUDA library: {cuda}")
