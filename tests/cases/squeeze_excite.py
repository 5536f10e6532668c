import torch.nn.functional as F

from tests.cases.activation import ACTIVATIONS, activate
from tests.checks import KINKS, Case, noise
from torch_ext.functional import squeeze_excite


def hidden_and_logits(input, reduce_weight, reduce_bias, expand_weight, expand_bias, activation):
    hidden = F.linear(input.mean((-2, -1)), reduce_weight.flatten(1), reduce_bias)
    return hidden, F.linear(
        activate(hidden, activation, 0.01), expand_weight.flatten(1), expand_bias
    )


class Excite(Case):
    name = "squeeze_excite"

    @staticmethod
    def ours(reduce_bias=None, expand_bias=None, **others):
        return squeeze_excite(reduce_bias=reduce_bias, expand_bias=expand_bias, **others)

    @staticmethod
    def stock(
        input, reduce_bias=None, expand_bias=None, activation="relu", gate="sigmoid", **weights
    ):
        biases = {"reduce_bias": reduce_bias, "expand_bias": expand_bias}
        _, logits = hidden_and_logits(input, activation=activation, **biases, **weights)
        # The slope of stock's own hardsigmoid is 1 / 6 in fp32, whatever the dtype.
        gates = logits.sigmoid() if gate == "sigmoid" else F.relu6(logits + 3) / 6
        return input * gates[..., None, None]

    def keywords(self):
        return {k: v for k, v in self.options.items() if k in ("activation", "gate")}

    def kinks(self, arguments):
        """The gradient is dropped for an image with a hidden unit at a kink, and for such a gate."""
        activation = self.options.get("activation", "relu")
        given = {"reduce_bias": None, "expand_bias": None, **arguments}
        hidden, logits = hidden_and_logits(**given, activation=activation)
        is_near = ((logits.abs() - 3).abs() < 0.1) & (self.options.get("gate") == "hardsigmoid")
        for kink in KINKS.get(activation, ()):
            is_near |= ((hidden - kink).abs() < 0.01).any(-1, keepdim=True)
        return [1], is_near.double()[..., None, None].expand_as(arguments["input"])

    def tensors(self):
        channels, hidden = self.shape[-3], self.options["hidden"]
        ones = (1, 1) * self.options.get("as_filters", True)
        tensors = {
            "input": noise(*self.shape, seed=1) + noise(*self.shape[:-2], 1, 1, seed=2),
            "reduce_weight": 2 * noise(hidden, channels, *ones, seed=3) / channels**0.5,
            "reduce_bias": noise(hidden, seed=4),
            "expand_weight": noise(channels, hidden, *ones, seed=5) / hidden**0.5,
            "expand_bias": noise(channels, seed=6),
        }
        has_bias = self.options.get("bias", True)
        return {name: one for name, one in tensors.items() if has_bias or "bias" not in name}


def excite(shape, hidden, **options):
    return Excite(shape, {"hidden": hidden, **options})


TYPICAL = [
    excite((5, 16, 8, 8), 4, activation="silu"),
    excite((3, 10, 5, 7), 3, gate="hardsigmoid", as_filters=False),
]
TINY = [excite((3, 4, 4, 5), 2, activation="silu")]
CASES = [
    *TYPICAL,
    *[excite((3, 8, 4, 4), 6, activation=name) for name in (None, *ACTIVATIONS)],
    *[excite((2, c, 7, 7), 5, activation="silu") for c in (1, 3, 58, 264)],
    excite((9, 520, 2, 4), 40, activation="silu", gate="hardsigmoid"),
    excite((10, 2104, 1, 2), 12, activation="silu"),
    excite((2, 8, 3, 3), 70, activation="gelu", bias=False),
    excite((1, 8, 96, 100), 2),
    excite((2, 3, 75, 71), 1, activation="silu"),
    excite((6, 16, 1, 1), 4),
    excite((4, 5, 5), 2),
]
