"""What `explain` saw, as text."""

import collections
import inspect
from collections.abc import Iterable

import torch
from torch.nn import Module

from torch_ext._ops.op import Step
from torch_ext.fusion import _adapters

_FUSED = "fused into one of ours"


class Log:
    def __init__(self, model: Module) -> None:
        self.model = model
        self.served: set[Module] = set()
        self.callers: list[Module] = []
        self.watched: set[Module] = set()
        self.idle: set[Module] = set()
        self.ours: set[Module] = set()
        self.unread: dict[str, str] = {}  # from a place in the source to the reason
        self._verdicts: dict[Module, dict[str, None]] = collections.defaultdict(dict)
        self._reasons: dict[Module, str] = {}
        self._fusions: collections.Counter[str] = collections.Counter()

    def note(self, layer: Module, step: Step, kernel: str) -> None:
        facts = [fact for fact in step.describe() if fact.holds]
        self.ours.add(layer)
        self._fusions.update(fact.counts_as for fact in facts if fact.counts_as)
        is_call = bool(layer._modules) and _adapters.step_maker(type(layer)) is None
        verdict = f"its {step.name} is " * is_call + (f"ours ({kernel})" if kernel else "ours")
        self._verdicts[layer][", ".join([verdict, *(fact.text for fact in facts)])] = None

    def fuse(self, layer: Module) -> None:
        self._verdicts[layer][_FUSED] = None

    def leave(self, layer: Module, reason: str | None) -> None:
        reason = (
            reason or _adapters.why_left(layer) or "it was called in a way that only stock takes"
        )
        self._reasons[layer] = reason
        self._verdicts[layer][f"left: {reason}"] = None

    def report(self, replays: Iterable[str]) -> str:
        layers = {
            name or "(model)": layer
            for name, layer in self.model.named_modules()
            if self._is_layer(layer)
        }
        mode = "training" if self.model.training else "evaluation"
        mode += "" if torch.is_grad_enabled() else ", without gradients"
        ours = [type(layer).__name__ for layer in layers.values() if layer in self.ours]
        left = [self._reasons[layer] for layer in layers.values() if layer in self._reasons]
        lines = [
            f"{type(self.model).__name__} in {mode}",
            f"Ours:  {len(ours)} layers" + _listed(ours),
            "Fused: "
            + (", ".join(f"{what}: {n}" for what, n in self._fusions.items()) or "nothing"),
            f"Left:  {len(left)} layers",
            *(
                f"{count:>9} because {why}"
                for why, count in collections.Counter(left).most_common()
            ),
        ]
        lines += (f"Not read: {place}, because {why}" for place, why in self.unread.items())
        lines += replays

        rows: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for name, layer in layers.items():
            verdict = "; ".join(self._verdicts[layer]) or "did not run"
            is_hooked = layer in self.ours and layer in self.watched
            rows[type(layer).__name__, verdict + "; a hook keeps it apart" * is_hooked].append(name)
        table = [
            (names[0] + f" and {len(names) - 1} more" * (len(names) > 1), *key)
            for key, names in rows.items()
        ]
        first, second = (max((len(row[column]) for row in table), default=0) for column in (0, 1))
        return "\n".join([*lines, "", *(f"{a:<{first}}  {b:<{second}}  {c}" for a, b, c in table)])

    def _is_layer(self, module: Module) -> bool:
        """Not a container, and not something that does nothing."""
        if module in self.ours or torch.nn.utils.parametrize.is_parametrized(module):
            return True
        if type(module).__module__.startswith("torch.nn.utils."):
            return False
        if module._modules:
            return bool(self._verdicts[module] and module._parameters)
        has_forward = inspect.getattr_static(module, "forward") is not Module.forward
        return has_forward and type(module) is not torch.nn.Identity and module not in self.idle


def _listed(items: Iterable[str]) -> str:
    counts = collections.Counter(items).most_common()
    return " ({})".format(", ".join(f"{count} {item}" for item, count in counts)) if counts else ""
