"""Training steps of timm models, stock and accelerated: 224 px, channels-last, fused AdamW."""

import argparse
import copy
import functools
import re

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext
from benchmarks import report
from benchmarks.timing import host_times

MODELS = {
    "cuda": [
        ("mobilenetv2_100", 256),
        ("mobilenetv2_100", 2),
        ("efficientnet_b0", 256),
        ("resnet50", 256),
        ("convnext_tiny", 128),
    ],
    "cpu": [("mobilenetv2_100", 16), ("convnext_tiny", 4)],
}


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def measure(name: str, batch: int, arguments: argparse.Namespace) -> report.Record:
    device = arguments.device
    stock = timm.create_model(name).to(device, memory_format=torch.channels_last)
    x = torch.randn(batch, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
    y = torch.randint(1000, (batch,), device=device)
    steps = {
        label: functools.partial(
            step, model, torch.optim.AdamW(model.parameters(), fused=True), x, y
        )
        for label, model in {
            "ours": torch_ext.accelerate(copy.deepcopy(stock)),
            "eager": stock,
        }.items()
    }
    torch.testing.assert_close(steps["ours"](), steps["eager"](), rtol=0.03, atol=0)

    ours, eager = host_times(list(steps.values()), device, repeats=5 if device == "cuda" else 1)
    record = {"model": name, "batch": batch, "ours": ours / 1e3, "eager": eager / 1e3}
    record["vs eager"] = eager / ours
    for label, call in steps.items() if device == "cuda" else ():
        torch.cuda.reset_peak_memory_stats()
        call()
        record[f"peak GiB, {label}"] = torch.cuda.max_memory_allocated() / 2**30
    return report.show_progress(record)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    chosen = [model for model in MODELS[arguments.device] if re.search(arguments.only, model[0])]
    records = [measure(name, batch, arguments) for name, batch in chosen]
    report.publish("models", arguments, {"A training step, wall milliseconds": records})


if __name__ == "__main__":
    main()
