import itertools

import torch
import torch.nn.functional as F

from tests.checks import Case, noise
from torch_ext.causal_conv1d import causal_conv1d_fn


def stock_causal(input, weight, bias=None, initial_states=None, activation=None):
    width = weight.size(1)
    states = (
        input.new_zeros(*input.shape[:2], width - 1) if initial_states is None else initial_states
    )
    tokens = torch.cat([states, input], 2).to(weight.dtype)
    with torch.autocast(input.device.type, enabled=False):
        output = F.conv1d(tokens, weight[:, None], bias, groups=len(weight))
    return (F.silu(output) if activation else output).to(input.dtype)


class Causal(Case):
    name = "causal_conv1d"
    stock = staticmethod(stock_causal)

    @staticmethod
    def ours(input, **others):
        return causal_conv1d_fn(input, **others)

    def keywords(self):
        return {"activation": self.options.get("activation")}

    def tensors(self):
        (batch, channels, _), width = self.shape, self.options["width"]
        tensors = {
            "input": noise(*self.shape, seed=1),
            "weight": noise(channels, width, seed=2) / 2,
        }
        if self.options.get("bias", True):
            tensors["bias"] = noise(channels, seed=3)
        if self.options.get("states"):
            tensors["initial_states"] = noise(batch, channels, width - 1, seed=4)
        return tensors


class Packed(Causal):
    """`lengths` go round, from row to row. A negative one is padding."""

    def stretches(self):
        """The row, start, end and index of each."""
        batch, _, length = self.shape
        lengths = enumerate(itertools.cycle(self.options["lengths"]))
        for row in range(batch):
            start = 0
            while start < length:
                index, own = next(lengths)
                yield row, start, min(start + abs(own), length), index if own > 0 else -1
                start += abs(own)

    def seq_idx(self, device):
        indices = torch.empty(self.shape[::2], dtype=self.options.get("index", torch.int32))
        for row, start, end, index in self.stretches():
            indices[row, start:end] = index
        return indices.to(device)

    def ours(self, input, **others):
        return causal_conv1d_fn(input, seq_idx=self.seq_idx(input.device), **others)

    def stock(self, input, initial_states=None, **others):
        """Each sequence alone."""
        rows = [[] for _ in input]
        for row, start, end, index in self.stretches():
            states = None if start or initial_states is None else initial_states[row, None]
            alone = stock_causal(input[row, None, :, start:end], initial_states=states, **others)
            rows[row].append(alone * (index >= 0))
        return torch.cat([torch.cat(row, 2) for row in rows])


def causal(shape, width, activation="silu", **options):
    kind = Packed if "lengths" in options else Causal
    return kind(shape, {"width": width, "activation": activation, **options})


TYPICAL = [causal((3, 16, 40), 4, states=True), causal((2, 6, 21), 3, None)]
TINY = [causal((3, 4, 6), 3, states=True), causal((2, 4, 8), 4)]
CASES = [
    *TYPICAL,
    *[causal((2, 8, 48), width, name) for width in (1, 2, 3, 4) for name in (None, "swish")],
    *[causal((2, 8, 24), width, states=True, bias=False) for width in (2, 5, 31)],
    *[causal((2, 12, length), 4, states=True) for length in (1, 2, 3, 5, 8, 137)],
    causal((1, 4, 5000), 4),
    causal((1, 8, 2600), 3, None, states=True),
    causal((2, 3, 1501), 4, states=True),
    causal((5, 1, 64), 4, states=True),
    causal((2, 2060, 8), 4, states=True),
    *[causal((2, 8, 304), width, lengths=(1, 2, 300, -1, 77, -3)) for width in (2, 4, 6)],
    causal((2, 5, 303), 4, lengths=(1, 2, 300), index=torch.int64),
    causal((1, 8, 3000), 4, None, lengths=(254, 1, 129, -2, 515)),
    causal((3, 8, 16), 4, lengths=(2, 14, -2, 3), states=True),
]
