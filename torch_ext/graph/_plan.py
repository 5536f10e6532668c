"""One way to run a graph: its steps, and where their temporaries lie in the workspace."""

import bisect
import sys
from collections.abc import Sequence
from typing import Any

from torch_ext.graph._lowering import Step
from torch_ext.graph._memory import Memory, views_in

_ALIGNMENT = 128  # a cache line


class Plan:
    """Prints as one line a step.

    Attributes:
        steps: a dict for each, with its "nodes", "kernel", "workspace_bytes", and the kernel's own
            tile sizes, "stages" and "warps".
        workspace_size: bytes, for the steps and for what passes between them.
    """

    def __init__(self, steps: Sequence[Step], fuses: bool, choice: int) -> None:
        self._steps, self._fuses, self._choice = steps, fuses, choice
        self.steps: list[dict[str, Any]] = [{"nodes": step.label, **step.plan} for step in steps]
        self.workspace_size = _lay_out(steps)

    def __repr__(self) -> str:
        lines = []
        for step in self._steps:
            facts = (f"{key} {value}" for key, value in step.plan.items() if key != "kernel")
            lines.append(f"{step.label}: {', '.join([step.plan['kernel'], *facts])}")
        return "\n".join([*lines, f"workspace: {self.workspace_size} bytes"])


def memories_of(step: Step) -> list[Memory]:
    return [*(view.memory for view in views_in(step.arguments)), step.scratch]


def _lay_out(steps: Sequence[Step]) -> int:
    """Gives each temporary the first gap that is free for as long as it is in use."""
    uses = [
        [one for one in dict.fromkeys(memories_of(step)) if one.is_temporary and one.size]
        for step in steps
    ]
    last_use = {memory: index for index, memories in enumerate(uses) for memory in memories}
    gaps, placed = _Gaps(), set()
    for index, memories in enumerate(uses):
        for memory in memories:
            if memory not in placed:
                memory.offset = gaps.take(memory.size)
                placed.add(memory)
        for memory in memories:
            if last_use[memory] == index:
                gaps.give_back(memory.offset, memory.size)
    return max((memory.offset + memory.size for memory in placed), default=0)


class _Gaps:
    """The free stretches of a workspace, in order. The last has no end."""

    def __init__(self) -> None:
        self._gaps = [range(sys.maxsize)]

    def take(self, size: int) -> int:
        index, gap = next((i, gap) for i, gap in enumerate(self._gaps) if len(gap) >= size)
        rest = gap[_aligned(size) :]
        self._gaps[index : index + 1] = [rest] if rest else []
        return gap.start

    def give_back(self, start: int, size: int) -> None:
        gaps, stop = self._gaps, start + _aligned(size)
        first = last = bisect.bisect(gaps, start, key=lambda gap: gap.start)
        if gaps[last].start == stop:
            stop, last = gaps[last].stop, last + 1
        if first and gaps[first - 1].stop == start:
            start, first = gaps[first - 1].start, first - 1
        gaps[first:last] = [range(start, stop)]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
