"""Keeps a replayed call's backward on the thread that asks for it.

Autograd would hand it to the GPU's own thread and sleep. A replay is so short that both threads
would then work from cold caches, which makes a small step over half as long again.
"""

import threading

import torch
from torch.autograd import Variable


class OnCallingThread:
    """While this lives, its thread runs every backward itself."""

    def __init__(self) -> None:
        self._thread = threading.get_ident() if torch._C._is_multithreading_enabled() else None
        torch._C._set_multithreading_enabled(False)

    def __del__(self) -> None:
        if self._thread == threading.get_ident():
            torch._C._set_multithreading_enabled(True)

    def outlive_backward(self) -> None:
        """Within a backward, autograd would undo the end. It lets go of its callbacks after it."""
        Variable._execution_engine.queue_callback(self._wait)

    def _wait(self) -> None:
        pass
