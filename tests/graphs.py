"""Builds a graph from torch tensors and runs it, with poisoned outputs and workspace."""

import torch

import torch_ext.graph as cudnn
from tests.checks import noise
from torch_ext.dtypes import torch_type


class Rig:
    def __init__(self, device="cpu", dtype=torch.float32, layout=None, **keywords):
        self.device, self.dtype, self.layout = device, dtype, layout or (lambda tensor: tensor)
        self.graph = cudnn.pygraph(**keywords)
        self.pack = {}

    def bind(self, tensor, name=""):
        key = self.graph.tensor_like(tensor, name)
        self.pack[key] = tensor
        return key

    def image(self, *shape, dtype=None):
        values = noise(*shape, seed=len(self.pack)).to(self.device, dtype or self.dtype)
        return self.bind(self.layout(values))

    def vector(self, channels, rank=4, dtype=None):
        """Positive, so that it can be a variance."""
        values = noise(1, channels, *[1] * (rank - 2), seed=len(self.pack)).abs() + 0.5
        wide = torch.promote_types(self.dtype, torch.float32)
        return self.bind(values.to(self.device, dtype or wide))

    def exact(self, *keys):
        return [self.pack[key].to("cpu", torch.float64, copy=True) for key in keys]

    def poisoned(self, key):
        dim, stride, dtype = key.get_dim(), key.get_stride(), torch_type(key.get_data_type())
        return torch.empty_strided(dim, stride, dtype=dtype, device=self.device).fill_(
            torch.nan if dtype.is_floating_point else 1
        )

    def workspace(self):
        size = self.graph.get_workspace_size()
        return torch.full((size,), 255, dtype=torch.uint8, device=self.device)

    def build(self, *outputs):
        self.outputs = [output.set_output(True) for output in outputs]
        self.graph.build()
        return self

    def run(self):
        self.pack |= {key: self.poisoned(key) for key in self.outputs}
        self.graph.execute(self.pack, self.workspace())
        return [self.pack[key] for key in self.outputs]

    def each_plan(self):
        for index in range(self.graph.get_execution_plan_count()):
            self.graph.select_plan(index)
            yield self.run()

    def labels(self):
        return [step["nodes"] for step in self.graph.plans[0].steps]
