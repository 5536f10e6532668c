"""CUDA graphs for a CPU, so that replaying is tested where there is no GPU."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ext.fusion._replay import device


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Tape(TorchDispatchMode):
    """Notes each op with its very tensors, and what it takes to undo the lot."""

    def __init__(self):
        super().__init__()
        self.ops, self.before, self.made = [], {}, set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        given = tensors_in((arguments, keywords))
        for tensor in given:
            if address(tensor) not in self.made and address(tensor) not in self.before:
                self.before[address(tensor)] = tensor.untyped_storage(), copy_of_memory(tensor)
        result = op(*arguments, **keywords or {})
        new = [one for one in tensors_in(result) if address(one) not in map(address, given)]
        self.made.update(map(address, new))
        if op._opname not in ("set_", "new_empty") and (new or op._schema.is_mutable):
            fixed = pytree.tree_map_only(torch.Tensor, alias, (arguments, keywords or {}, result))
            self.ops.append((op, *fixed, list(map(address, new))))
        return result

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, arguments, keywords, old, new in self.ops:
                found = op(*arguments, **keywords)
                for target, source in zip(tensors_in(old), tensors_in(found), strict=True):
                    if address(target) in new:
                        target.data.copy_(source)


def alias(tensor):
    return tensor.data


def copy_of_memory(tensor):
    return tensor.untyped_storage().clone()


class Pool:
    has_room = True

    def __init__(self, place):
        pass

    def capture(self, work):
        tape = Tape()
        try:
            with torch.random.fork_rng([]), tape:
                result = work()
        finally:
            for storage, values in tape.before.values():
                storage.copy_(values)
        return device.Recording(tape.replay, result)

    def take_turn(self):
        pass

    def leaves_room(self):
        return self.has_room

    def allocated_bytes(self):
        return 0

    def most_bytes(self):
        return 1


def install(monkeypatch):
    monkeypatch.setattr(device, "TYPE", "cpu")
    monkeypatch.setattr(device, "Pool", Pool)
    monkeypatch.setattr(device, "is_capturing", lambda: False)
