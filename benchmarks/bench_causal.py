"""The causal convolution of language models, beside causal-conv1d and fla if they are installed."""

import functools
import importlib.util
import inspect
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from benchmarks.timing import device_time, host_times
from torch_ext.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MAMBA = 8, 4096, 2048


class Layer(NamedTuple):
    shape: tuple[int, int, int]
    layout: str  # "first", "last", or "slice" for the middle channels of a wider "last"
    is_packed: bool = False
    width: int = 4
    activation: str | None = "silu"
    dtype: torch.dtype = BF16


LAYERS = {
    "whole": [Layer(MAMBA, layout) for layout in ("first", "last", "slice")],
    "packed": [Layer(MAMBA, layout, True) for layout in ("first", "last")],
    "neighbours": [
        Layer((1, 8192, 8192), "last"),
        Layer((4, 2048, 4096), "first", width=3, activation=None),
        Layer((32, 1536, 512), "last", dtype=FP16),
        Layer((4, 5120, 1024), "first", dtype=FP32),
        Layer((8, 3328, 1001), "last"),
        Layer((8, 3328, 1001), "first"),
    ],
}


def stock(layer: Layer, seq_idx: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    length, halo = x.size(2), layer.width - 1
    if seq_idx is None:
        y = F.conv1d(x, weight[:, None], bias, padding=halo, groups=len(weight))[..., :length]
    else:
        tokens, indices = F.pad(x, (halo, 0)), F.pad(seq_idx, (halo, 0))
        y = bias[:, None]
        for k in range(layer.width):
            counts = (indices[:, k : k + length] == seq_idx)[:, None]
            y = y + tokens[..., k : k + length] * counts * weight[:, k, None]
    return F.silu(y) if layer.activation else y


def peers_for(layer: Layer, seq_idx: Tensor | None) -> dict[str, harness.Operator]:
    peers: dict[str, harness.Operator] = {}
    if importlib.util.find_spec("causal_conv1d") and (seq_idx is None or layer.layout != "first"):
        function = importlib.import_module("causal_conv1d").causal_conv1d_fn
        peers["causal-conv1d"] = functools.partial(
            function, seq_idx=seq_idx, activation=layer.activation
        )
    if importlib.util.find_spec("fla") and layer == Layer(MAMBA, layer.layout) != Layer(
        MAMBA, "first"
    ):
        os.environ["FLA_GLUON"] = "1"  # its fastest kernels
        fla = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
        peers["fla"] = lambda x, *others: fla(x.mT, *others, activation=layer.activation)[0].mT
    return peers


def make_row(group: str, layer: Layer, device: str) -> harness.Row:
    (batch, channels, length), layout, is_packed, width, activation, dtype = layer
    if device == "cpu":
        batch, channels, dtype = min(batch, 2), channels // 4, FP32
    shape = batch, channels, length
    torch.manual_seed(0)
    starts = torch.rand(batch, length, device=device) < 1 / 300
    seq_idx = starts.cumsum(1).int() if is_packed else None

    def make_arguments() -> list[Tensor]:
        if layout == "slice":
            wider = harness.random_image((batch, 2 * channels + 64, length), dtype, "last", device)
            x = wider.detach()[:, channels : 2 * channels]
        else:
            x = harness.random_image(shape, dtype, layout, device)
        weight, bias = (
            torch.randn(s, dtype=dtype, device=device) for s in [(channels, width), (channels,)]
        )
        return [one.requires_grad_() for one in (x, weight / 2, bias)]

    return harness.Row(
        group,
        f"{harness.describe(shape, dtype, layout)} k{width} {activation or ''}".strip(),
        make_arguments,
        functools.partial(causal_conv1d_fn, seq_idx=seq_idx, activation=activation),
        functools.partial(stock, layer, seq_idx),
        5 * math.prod(shape) * dtype.itemsize,
        compiles=group != "neighbours",
        peers=peers_for(layer, seq_idx) if device == "cuda" else {},
    )


def decoding(device: str) -> Iterator[report.Record]:
    theirs = importlib.import_module("transformers.models.mamba2.modeling_mamba2")
    updates = {
        "ours": causal_conv1d_update,
        "transformers": inspect.unwrap(theirs.causal_conv1d_update),
    }
    if device == "cuda" and importlib.util.find_spec("causal_conv1d"):
        updates["causal-conv1d"] = importlib.import_module("causal_conv1d").causal_conv1d_update
    channels, dtype = MAMBA[1], BF16 if device == "cuda" else FP32
    for batch in (1, 64):
        shapes = (batch, channels, 1), (batch, channels, 4), (channels, 4), (channels,)
        tensors = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
        calls = [functools.partial(update, *tensors, "silu") for update in updates.values()]
        record: report.Record = {"batch": batch, "channels": channels}
        walls = host_times(calls, device, 100 if device == "cuda" else 5)
        record |= {f"wall, {name}": wall for name, wall in zip(updates, walls, strict=True)}
        for name, call in zip(updates, calls, strict=True) if device == "cuda" else ():
            record[f"device, {name}"] = device_time([call] * 20, device)
        yield report.show_progress(record)


def main() -> None:
    arguments = report.parse_arguments(__doc__)
    rows = (
        make_row(group, one, arguments.device) for group, some in LAYERS.items() for one in some
    )
    tables = {
        "Forward + backward, microseconds": harness.measure(rows, arguments),
        "A decoded token, microseconds": list(decoding(arguments.device)),
    }
    report.publish("causal", arguments, tables)


if __name__ == "__main__":
    main()
