"""One AdamW step, against `torch.optim.AdamW(fused=True)` and `clip_grad_norm_`."""

import argparse
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence

import timm
import torch
from torch import Tensor

from benchmarks import report
from benchmarks.timing import copy_time, device_time, sets_to_leave_cache
from torch_ext.optim import AdamW

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Shapes = Sequence[Sequence[int]]


def gpt2() -> Shapes:
    width = 768
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [(width,)] * 4 + linears + [shape[1:] for shape in linears]
    return [(50257, width), (1024, width), *block * 12, (width,), (width,)]


def timm_shapes(name: str) -> Shapes:
    with torch.device("meta"):
        return [parameter.shape for parameter in timm.create_model(name).parameters()]


MODELS: dict[str, Callable[[], Shapes]] = {
    "GPT-2": gpt2,
    "ResNet-50": functools.partial(timm_shapes, "resnet50"),
    "MobileNetV2": functools.partial(timm_shapes, "mobilenetv2_100"),
    "DenseNet-201": functools.partial(timm_shapes, "densenet201"),
}
# Model, dtype, and our optimizer's options. Stock has no counterpart of the last three's.
ROWS: list[tuple[str, torch.dtype, dict[str, object]]] = [
    *[
        (model, dtype, options)
        for model, dtype in [("GPT-2", FP32), ("GPT-2", BF16), *((m, FP32) for m in [*MODELS][1:])]
        for options in list[dict[str, object]]([{}, {"max_grad_norm": 1.0}])
    ],
    ("GPT-2", FP16, {"eps": 1e-3}),
    ("GPT-2", FP32, {"amsgrad": True}),
    ("GPT-2", BF16, {"compensation": "stochastic"}),
    ("GPT-2", BF16, {"compensation": "kahan"}),
    ("GPT-2", BF16, {"state_dtype": FP32}),
]


class Trainer:
    """Parameters, two sets of gradients that take turns, and an optimizer."""

    def __init__(
        self,
        shapes: Shapes,
        dtype: torch.dtype,
        device: str,
        options: dict[str, object],
        ours: bool,
    ) -> None:
        torch.manual_seed(0)
        self.params, *grads = (
            [torch.randn(shape, dtype=dtype, device=device) for shape in shapes] for _ in range(3)
        )
        self.grads = itertools.cycle(grads)
        self.clips = not ours and "max_grad_norm" in options
        if not ours:
            options = {name: options[name] for name in options.keys() & {"eps", "amsgrad"}}
            options |= {"fused": True, "capturable": device == "cuda"}
        kind: Callable[..., torch.optim.Optimizer] = AdamW if ours else torch.optim.AdamW
        self.optimizer = kind(self.params, lr=0.1, **options)
        self.refresh()
        self.step()

    def refresh(self) -> None:
        for param, grad in zip(self.params, next(self.grads), strict=True):
            param.grad = grad.detach()

    def step(self) -> None:
        if self.clips:
            torch.nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizer.step()

    def wall_time(self) -> float:
        """Microseconds a step, in a run of them with fresh gradient tensors for each."""
        steps, total = 20, 0.0
        for _ in range(steps):
            self.refresh()
            start = time.perf_counter()
            self.step()
            torch.cuda.synchronize()
            total += time.perf_counter() - start
        return total * 1e6 / steps

    def bytes_moved(self, clips: bool) -> int:
        """Each gradient is read, once more for its norm, and all else is read and written."""

        def size(tensors: Sequence[Tensor]) -> int:
            return sum(tensor.nbytes for tensor in tensors)

        state = [tensor for own in self.optimizer.state.values() for tensor in own.values()]
        return (3 + clips) * size(self.params) + 2 * size(state)


def measure(
    model: str, dtype: torch.dtype, options: dict[str, object], device: str
) -> report.Record:
    make = functools.partial(Trainer, MODELS[model](), dtype, device, options)
    ours, stock = make(True), make(False)
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours.params, stock.params, rtol=tolerance, atol=max(tolerance, 1e-4))

    moved = ours.bytes_moved("max_grad_norm" in options)
    record: report.Record = {"floor": copy_time(moved, device)}
    for name, first in {"ours": ours, "fused": stock}.items():
        others = [make(first is ours) for _ in range(sets_to_leave_cache(moved, device) - 1)]
        steps = [trainer.step for trainer in (first, *others)]
        record[name] = min(device_time(steps, device) for _ in range(2))
    record["efficiency"] = record["floor"] / record["ours"]
    record["vs fused"] = record["fused"] / record["ours"]
    if device == "cuda":
        rounds = [[trainer.wall_time() for trainer in (ours, stock)] for _ in range(8)]
        mine, theirs = map(min, zip(*rounds, strict=True))
        record |= {"wall, ours": mine, "wall, fused": theirs, "vs fused, wall": theirs / mine}
    return record


def records(arguments: argparse.Namespace) -> Iterator[report.Record]:
    for model, dtype, options in ROWS:
        words = [model, str(dtype), *(f"{name}={value}" for name, value in options.items())]
        name = " ".join(words).replace("torch.", "")
        if re.search(arguments.only, name):
            yield report.show_progress(
                {"row": name} | measure(model, dtype, options, arguments.device)
            )


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    report.publish("adamw", arguments, {"One step, microseconds": list(records(arguments))})


if __name__ == "__main__":
    main()
