import torch.nn.functional as F

from tests.checks import Case, noise
from torch_ext.functional import layer_norm, rms_norm


def along(function, input, normalized_shape, dim=None, **others):
    count = len(normalized_shape)
    last = tuple(range(-count, 0))
    own = last if dim is None else tuple(range(dim, dim + count))
    return function(input.movedim(own, last), normalized_shape, **others).movedim(last, own)


class LayerNorm(Case):
    name = "layer_norm"
    ours = staticmethod(layer_norm)
    vectors = "weight", "bias"

    @staticmethod
    def stock(**arguments):
        return along(F.layer_norm, **arguments)

    def normalized_shape(self):
        count = self.options.get("count", 1)
        return list(self.shape[self.options.get("dim", -count) :][:count])

    def keywords(self):
        given = {name: self.options[name] for name in ("dim", "eps") if name in self.options}
        return {"normalized_shape": self.normalized_shape(), **given}

    def tensors(self):
        shape = self.normalized_shape()
        vectors = {"weight": 1 + noise(*shape, seed=2) / 2, "bias": noise(*shape, seed=3)}
        names = self.options.get("vectors", self.vectors)
        return {"input": 2 * noise(*self.shape, seed=1) + 1, **{k: vectors[k] for k in names}}


class RmsNorm(LayerNorm):
    name = "rms_norm"
    ours = staticmethod(rms_norm)
    vectors = ("weight",)

    @staticmethod
    def stock(**arguments):
        return along(F.rms_norm, **arguments)


def layer(shape, **options):
    return LayerNorm(shape, options)


def rms(shape, **options):
    return RmsNorm(shape, {"eps": 1e-6, **options})


TYPICAL = [layer((3, 24, 6, 8), dim=1), rms((2, 10, 5, 7), dim=1)]
TINY = [layer((3, 4, 4, 5), dim=1), rms((3, 4, 4, 5), dim=1)]
CASES = [
    *TYPICAL,
    *[layer((3, 13, width)) for width in (5, 8, 40, 96, 130, 384, 768, 1001, 1536, 4096)],
    *[rms((2, 7, width)) for width in (3, 64, 1280, 2050)],
    layer((2, 3, 20000)),
    layer((1, 3, 16387)),
    layer((700, 9, 16)),
    *[layer((2, c, 4, 6), dim=1) for c in (3, 96, 520)],
    *[layer((2, 1, 6, 1), dim=dim, eps=0.1) for dim in (1, 3)],
    layer((2, 4200, 2, 4), dim=1),
    layer((3, 40, 7, 7), dim=1, eps=0.1),
    layer((4, 16, 1, 1), dim=1),
    layer((2, 6, 5, 8), count=3),
    layer((2, 6, 5, 8), count=2, dim=1),
    rms((2, 6, 5, 8), dim=-2),
    layer((12, 5, 8), dim=0),
    layer((2, 5, 48), vectors=()),
    layer((2, 48, 8), dim=1, vectors=("weight",)),
    layer((2, 5, 48), vectors=("bias",)),
    rms((2, 5, 48), vectors=()),
]
