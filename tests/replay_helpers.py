"""Runs a loop on a model with and without `cuda_graphs`, which must not differ."""

import copy
from collections import OrderedDict

import torch
from torch import nn

import torch_ext
from torch_ext.fusion._attachment import attachment_of

STEPS = 7


def block(dropout=0.2):
    depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
    norms = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
    pointwise = nn.Conv2d(8, 8, 1, bias=False)
    return nn.Sequential(pointwise, norms[0], nn.ReLU6(), depthwise, norms[1], nn.Dropout(dropout))


class Net(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.first, self.second, self.head = block(dropout), block(dropout), nn.Linear(8, 3)
        self.unused, self.scale, self.shifts = nn.Linear(2, 2), 2.0, [0.5]
        self.tables = OrderedDict(), {"gain": 1.5}, OrderedDict(gain=0.5, other=1.0)

    def between(self, x):
        gain = sum(next(iter(table.values()), 0) for table in self.tables)
        return x * self.scale * gain + self.shifts[-1]

    def forward(self, x):
        return self.head(self.second(self.between(self.first(x))).tanh().amax((2, 3)))


def net_with(between):
    return type("Net", (Net,), {"between": between})


def images(place, step, batch=4):
    values = torch.randn(batch, 8, 6, 6, generator=torch.Generator().manual_seed(step))
    return values.to(place, memory_format=torch.channels_last)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def train(model, place, steps=STEPS):
    """Keeps every output and gradient as it was handed out."""
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.05), []
    for step in range(steps):
        output = model(images(place, step))
        output.square().mean().backward()
        kept.append((output.detach(), gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return kept


def schedule_of(module):
    return attachment_of(module).schedules.get(module)


def replays(module):
    return schedule.replays if (schedule := schedule_of(module)) else 0


def assert_same(loop, place, make=Net, tolerance=1e-5):
    """Returns the model that had the option."""
    stock, found = make().to(place, memory_format=torch.channels_last), []
    for cuda_graphs in (False, True):
        model = torch_ext.accelerate(copy.deepcopy(stock), cuda_graphs=cuda_graphs)
        torch.manual_seed(1)
        found.append((loop(model, place), model.state_dict(), torch.rand(2, device=place)))
    torch.testing.assert_close(found[1], found[0], rtol=tolerance, atol=tolerance)
    return model
