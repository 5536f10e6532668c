"""One way to run a graph: its steps, and where their temporaries lie in the workspace."""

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
    last_use = {memory: index for index, step in enumerate(steps) for memory in memories_of(step)}
    live: list[Memory] = []
    size = 0
    for index, step in enumerate(steps):
        live = [memory for memory in live if last_use[memory] >= index]
        for memory in memories_of(step):
            if not memory.is_temporary or memory in live or memory.size == 0:
                continue
            for other in sorted(live, key=lambda other: other.offset):
                if memory.offset + memory.size > other.offset:
                    memory.offset = -(-(other.offset + other.size) // _ALIGNMENT) * _ALIGNMENT
            live.append(memory)
            size = max(size, memory.offset + memory.size)
    return size
