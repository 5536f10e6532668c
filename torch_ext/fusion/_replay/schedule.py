"""Decides, for each call of one module, whether it is run, watched, captured or replayed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import Module

from torch_ext.fusion._replay import device, watch
from torch_ext.fusion._replay.call import Call, Nest
from torch_ext.fusion._replay.captured import Captured, first_line, no_weight_cache
from torch_ext.fusion._replay.snapshot import Snapshot

Forward = Callable[[Sequence[object], Mapping[str, object]], object]

# The first call with a signature may fill caches. The next two are watched, and compared.
_NORMAL_CALLS = 3
_MOST_GRAPHS, _MOST_SNAPSHOTS = 8, 4
_RARE = 16  # calls between two with the same signature
_IDLE = 256  # calls, after which a graph gives way to a new one
_CAPTURE_COST = 64  # calls. However the model changes, capturing takes a bounded share of the time


class Refusal(NamedTuple):
    reason: str
    tries_parts: bool = True


@dataclass
class _Case:
    """Calls with one signature, of the module in one state."""

    calls: int = 0
    last: int = 0
    trace: list[str] | None = None
    written: set[int] = field(default_factory=set)
    captured: Captured | None = None
    refusal: Refusal | None = None


class Schedule:
    def __init__(self) -> None:
        self.replays = 0
        self.refusal: Refusal | None = None  # the latest
        self._is_restless = False  # the module changes all the time
        self._cases: dict[Snapshot, dict[Hashable, _Case]] = {}  # the latest comes last
        self._pools: dict[torch.device, device.Pool] = {}
        self._latest: Captured | None = None
        self._clock = self._changes = 0
        self._paid_until = -_MOST_GRAPHS * _CAPTURE_COST

    def graphs(self) -> list[Captured]:
        return [case.captured for case in self._all_cases() if case.captured]

    def case_for(self, module: Module, call: Call) -> tuple[Snapshot, _Case] | Refusal:
        self._clock += 1
        snapshot = None if self._is_restless else self._snapshot_of(module)
        if snapshot is None:
            assert self.refusal is not None
            return self.refusal
        cases, signature = self._cases[snapshot], call.signature()
        case = cases.get(signature)
        if case is None:
            self._forget_rare(cases)
            case = cases[signature] = _Case()
        elif case.captured is None and self._clock - case.last > _RARE:
            case.calls = 0
        case.calls, case.last = case.calls + 1, self._clock
        reason = signature if isinstance(signature, str) else snapshot.refusal
        if reason and case.calls > 1:  # a lazy module's hooks are gone by then
            case.refusal = Refusal(reason)
        self.refusal = case.refusal or self.refusal
        return case.refusal or (snapshot, case)

    def run(
        self, module: Module, forward: Forward, call: Call, snapshot: Snapshot, case: _Case
    ) -> object:
        assert call.device is not None
        if call.device not in self._pools:
            self._pools[call.device] = device.Pool(call.device)
        pool = self._pools[call.device]
        if self._latest is None or not self._latest.is_busy:
            if case.captured is None and case.calls > _NORMAL_CALLS and self._may_capture():
                self._latest = None
                try:
                    case.captured = Captured(forward, call, snapshot, case.written, pool)
                except Exception as error:  # if it is the model's own, it comes again below
                    case.refusal = Refusal(f"its capture failed: {first_line(error)}")
            self._latest = case.captured
            if case.captured is not None:
                self.replays += 1
                return case.captured.replay(call)
            if not pool.leaves_room():
                for other in self._all_cases():
                    other.captured = None
        if 1 < case.calls <= _NORMAL_CALLS:
            return self._watch(module, forward, call, snapshot, case)
        return forward(call.arguments, call.keywords)

    def _watch(
        self, module: Module, forward: Forward, call: Call, snapshot: Snapshot, case: _Case
    ) -> object:
        assert call.device is not None
        pool, inputs = self._pools[call.device], call.nest.tensors
        seen, before = watch.Watch(snapshot, inputs, call.device), pool.allocated_bytes()
        calls, case.calls = case.calls, 1  # a call that raises has shown nothing
        with no_weight_cache():
            result = seen.run(lambda: forward(call.arguments, call.keywords))
        if pool.allocated_bytes() - before > pool.most_bytes():
            case.refusal = Refusal("it would hold over a third of the GPU's memory", False)
        elif seen.hazard:
            case.refusal = Refusal(seen.hazard)
        elif not snapshot.holds(module):
            case.refusal = Refusal(f"it changes {snapshot.change(module)}")
        elif watch.recomputes(Nest(result).tensors, inputs):
            case.refusal = Refusal("it is checkpointed")
        elif case.trace not in (None, seen.trace):
            case.refusal = Refusal("its calls differ from step to step")
        case.calls, case.trace, case.written = calls, seen.trace, seen.written
        return result

    def _snapshot_of(self, module: Module) -> Snapshot | None:
        for snapshot in reversed(self._cases):
            if snapshot.holds(module):
                self._cases[snapshot], self._changes = self._cases.pop(snapshot), 0
                return snapshot
        self._changes += 1
        if self._changes > _MOST_SNAPSHOTS:
            change = next(reversed(self._cases)).change(module)
            self.refusal, self._is_restless = Refusal(f"{change} changes at every call"), True
            self._cases, self._latest = {}, None
            return None
        snapshot = Snapshot(module)
        addresses = set(snapshot.addresses)
        kept = [old for old in self._cases if addresses.issuperset(old.addresses)]
        self._cases = {old: self._cases[old] for old in kept[1 - _MOST_SNAPSHOTS :]}
        self._cases[snapshot] = {}
        return snapshot

    def _forget_rare(self, cases: dict[Hashable, _Case]) -> None:
        for signature, case in list(cases.items()):
            age = self._clock - case.last
            if case.captured is None and age > (_IDLE if case.refusal else _RARE):
                del cases[signature]

    def _may_capture(self) -> bool:
        if self._paid_until > self._clock:
            return False
        captured = [case for case in self._all_cases() if case.captured]
        if len(captured) >= _MOST_GRAPHS:
            oldest = min(captured, key=lambda case: case.last)
            if self._clock - oldest.last < _IDLE:
                return False
            oldest.captured = None
        earliest = self._clock - _MOST_GRAPHS * _CAPTURE_COST
        self._paid_until = max(self._paid_until, earliest) + _CAPTURE_COST
        return True

    def _all_cases(self) -> list[_Case]:
        return [case for cases in self._cases.values() for case in cases.values()]
