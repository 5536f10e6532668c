"""A dense convolution with any of the steps that it can host, or be hosted by, on either side."""

import torch
import torch.nn.functional as F

from tests.cases.activation import activate
from tests.checks import Case, noise
from tests.hosted import clear_of_kinks, norm_vectors, our_norm, stock_norm
from torch_ext._ops.depthwise import Depthwise
from torch_ext._ops.pointwise import Pointwise, Stem
from torch_ext._ops.run import run
from torch_ext._ops.squeeze_excite import Excite
from torch_ext.fusion._fused import run_fused

NORMS = "first_", "before_", "after_"


def rounded(tensor):
    return tensor.bfloat16().double()


class Dense(Case):
    """[[norm ->] depthwise ->] [norm ->] [gate ->] convolution [-> norm [+ input | -> depthwise]]

    `before` and `after` are the norms' activations. `taps_before` and `taps_after` are the depthwise
    filters' sizes and strides.
    """

    name = "dense"
    buffers = tuple(norm + name for norm in NORMS for name in ("mean", "var"))

    def keywords(self):
        return {}

    def option(self, name, default=None):
        return self.options.get(name, default)

    def tensors(self):
        channels, outputs, size = self.shape[1], self.options["outputs"], self.option("filter", 1)
        x = rounded(2 * noise(*self.shape, seed=1) + noise(channels, 1, 1, seed=2))
        weight = noise(outputs, channels, size, size, seed=3) / channels**0.5 / size
        found = {"input": x, "weight": rounded(weight)}
        for seed, (norm, count) in enumerate(
            zip(NORMS, (channels, channels, outputs), strict=True)
        ):
            found |= norm_vectors(count, 4 + seed, norm) if norm[:-1] in self.options else {}
        if "before" in self.options and "taps_before" not in self.options:
            found["input"] = clear_of_kinks(
                x, found, self.trains, self.options["before"], "before_"
            )
        for name, count in (("taps_before", channels), ("taps_after", outputs)):
            if name in self.options:
                k, _ = self.options[name]
                found[name] = rounded(noise(count, 1, k, k, seed=7) / k)
        if self.option("gate"):
            found["reduce"] = rounded(noise(5, channels, 1, 1, seed=8) / channels**0.5)
            found["expand"] = rounded(noise(channels, 5, 1, 1, seed=9))
        return found

    @property
    def trains(self):
        return self.option("trains", True)

    def kinks(self, arguments):
        return [], self.stock(**arguments)

    def ours(self, input, weight, **given):
        def norm(name):
            return (
                [our_norm(given, self.trains, self.options[name], f"{name}_")]
                if name in self.options
                else []
            )

        def depthwise(name):
            k, stride = self.option(name, (0, 0))
            return [Depthwise(2, given[name], None, stride, k // 2)] if k else []

        steps = [*norm("first"), *depthwise("taps_before"), *norm("before")]
        if self.option("gate"):
            steps.append(Excite(given["reduce"], None, given["expand"], None, "silu"))
        record = Stem if "filter" in self.options else Pointwise
        steps.append(record(weight, self.option("stride", 1), self.option("padding", 0)))
        steps += [*norm("after"), *depthwise("taps_after")]
        return run_fused(
            run, input, steps, (input, False, True) if self.option("residual") else None
        )

    def stock(self, input, weight, **given):
        def norm(x, name, activation):
            return (
                stock_norm(x, given, self.trains, activation, f"{name}_")
                if name in self.options
                else x
            )

        def depthwise(x, name):
            k, stride = self.option(name, (0, 0))
            return F.conv2d(x, given[name], None, stride, k // 2, 1, x.size(1)) if k else x

        x = depthwise(norm(input, "first", self.option("first")), "taps_before")
        x = norm(x, "before", self.option("before"))
        if self.option("gate"):
            hidden = F.silu(F.conv2d(x.mean((2, 3), True), given["reduce"]))
            x = x * torch.sigmoid(F.conv2d(hidden, given["expand"]))
        y = F.conv2d(x, weight, None, self.option("stride", 1), self.option("padding", 0))
        y = norm(y, "after", None)
        y = activate(y + input if self.option("residual") else y, self.option("after"), 0.01)
        return depthwise(y, "taps_after")


class Image(Dense):
    """A network's input has no gradient."""

    name = "stem"
    buffers = *Dense.buffers, "input"


def dense(shape, outputs, **options):
    return (Image if "filter" in options else Dense)(shape, {"outputs": outputs, **options})
