import torch

from tests.checks import Case, noise
from torch_ext.functional import global_response_norm


class Response(Case):
    name = "global_response_norm"
    ours = staticmethod(global_response_norm)

    @staticmethod
    def stock(input, weight, bias, eps=1e-6):
        lengths = torch.linalg.vector_norm(input, dim=(2, 3), keepdim=True)
        response = input * (lengths / (lengths.mean(1, keepdim=True) + eps))
        return (weight.view(-1, 1, 1) * response + bias.view(-1, 1, 1) + input).to(input.dtype)

    def tensors(self):
        channels = self.shape[1]
        return {
            "input": noise(*self.shape, seed=1)
            * noise(*self.shape[:2], 1, 1, seed=2).abs().add(0.2),
            "weight": noise(channels, seed=3),
            "bias": noise(channels, seed=4),
        }


TYPICAL = [Response((5, 16, 8, 8)), Response((3, 10, 5, 7), {"eps": 0.5})]
TINY = [Response((3, 4, 4, 5))]
CASES = [
    *TYPICAL,
    *[Response((2, c, 7, 7)) for c in (1, 3, 58, 264)],
    Response((9, 2560, 2, 2)),
    Response((1, 8, 96, 100)),
    Response((2, 3, 75, 71)),
    Response((6, 16, 1, 1)),
]
