"""The record that describes an operator to the ladder, to autograd and to both front ends."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._ops import layout

Tensors = Sequence[Tensor | None]
Kept = Sequence[Any]  # tensors, and None for those that a step has not kept

# What a step can take on. A "prologue" is the norm before it and an "epilogue" the norm after it.
# A norm that can be either is "pending", and one that measures its batch has "statistics". A
# "squeeze" is a mean over each image's pixels, and a "border" is zeros around the input. A
# "summing" epilogue also takes the norm's residual. A step that "excites" can leave its gate to one
# that is "excited". One that "permutes" can move an image's channels last, and back. One
# that "rounds" can write 16 bits for a product that would round its result. With a "reader", it is
# told that product's weight.
Part = Literal[
    "activation",
    "residual",
    "gate",
    "border",
    "prologue",
    "epilogue",
    "pending",
    "statistics",
    "squeeze",
    "summing",
    "excites",
    "excited",
    "permutes",
    "rounds",
    "reader",
]

RECORDS: dict[str, type["Step"]] = {}


class Fact(NamedTuple):
    holds: bool
    text: str
    counts_as: str | None = None  # among the things that were fused


class HostedNorm(NamedTuple):
    """A norm as another step's kernel op takes it. By default there is none."""

    statistics: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    activation: int = 0
    negative_slope: float = 0.0


class Unfinished(NamedTuple):
    """A norm that leaves its backward's last pass to the step before. By default there is none."""

    input: Tensor | None = None
    statistics: Tensor | None = None
    weight: Tensor | None = None
    moments: Tensor | None = None


class Gate(NamedTuple):
    """A factor for each image and channel, which comes after the norm."""

    values: Tensor
    norm: HostedNorm


class Shift(NamedTuple):
    """A product's bias, and the code of the curve after it."""

    bias: Tensor
    curve: int


class Place(NamedTuple):
    """Of a step in its run."""

    sizes: Sequence[int]  # of its own input
    before: "Step | None"
    after: "Step | None"
    residual: Tensor | None  # that the run ends by adding


class Flow:
    """What passes from one step of a run to the next, forward or backward.

    Backward, a step that applied a norm may also apply its slope and leave its `moments`. If it has
    gone on to the gradient of the norm's input, that `is_finished`.
    """

    pending: "Step | None" = None  # a norm that `tensor` has yet to go through
    gate: Gate | None = None  # likewise
    shift: Shift | None = None  # likewise
    grad_shift: Tensor | None = None  # backward, from the step that applied that
    unfinished: Unfinished | None = None  # likewise, backward
    moments: Tensor | None = None  # of `tensor`, for the norm that comes next
    addend: Tensor | None = None  # the gradient that came round a residual, for the first step
    owns_addend = False  # nothing else holds it, so it can be added to in place
    is_finished = False

    def __init__(self, tensor: Tensor, differentiates: bool) -> None:
        self.tensor, self.differentiates = tensor, differentiates


class Step:
    """A subclass is an operator's record. An instance is one call, without its input.

    It is made for that call, and may note on itself whatever its backward needs, but for tensors.
    """

    name: str  # of the operator, in messages
    differentiable: ClassVar[tuple[str, ...]] = ()  # the fields that can have a gradient
    unbatched_rank: int | None = None  # of an input that is taken as a batch of one
    is_stand_in = False  # for a stock call, whose dtypes and strides it must keep
    has_absorbed = False  # stock calls around it
    is_optional = False  # its run is cut around it for an input that it does not take
    is_stock = False  # its run only carries it, and a stock kernel does its work
    adds_gradient = False  # its backward takes the flow's `addend`, as it knows once it has run
    follows_any_input = False  # it needs nothing of its run's input, in rank or in dtype
    takes_shift = False  # from the flow
    gives_last = False  # its result is a channels-last image, as it knows once it has entered
    is_around = False  # its residual is its run's input before any cast, as it knows once checked
    kept: slice  # its part of what its run has saved
    why_left = "our kernels do not take this input here"

    def __init_subclass__(cls) -> None:
        RECORDS[cls.__name__] = cls

    # The ladder

    def as_op(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        """Shows the call to whatever is tracing it."""
        return self.reference(input)

    def check(self, input: Tensor) -> Tensor:
        """Parses the arguments, or raises. Returns the input, which it may pad."""
        return input

    def takes(self, input: Tensor) -> bool:
        """Whether the kernels do, on a device that they cover."""
        return True

    def reference(self, input: Tensor) -> Tensor:
        """The same in stock operators, for other devices and for transforms."""
        raise NotImplementedError

    def cast(self, input: Tensor) -> Tensor:
        """Applies autocast to the input, which it returns, and to its own tensors."""
        return input

    # The kernels

    def tensors(self) -> Tensors:
        return [getattr(self, name) for name in self.differentiable]

    def forward(self, flow: Flow, following: "Step | None") -> Kept:
        """Moves the flow on. Returns what backward needs: first the input, then `tensors()`."""
        raise NotImplementedError

    def forward_into(self, input: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def backward(self, flow: Flow, kept: Kept, needs: Sequence[bool], before: Kept) -> Tensors:
        """Moves the flow back, and returns the gradients of `tensors()`.

        `needs` is for the input and then for those, and `before` what the previous step kept.
        """
        raise NotImplementedError

    def sum_of_gradients(self, around: Tensor, through: Tensor) -> Tensor:
        """Of a step that `is_around`: its residual's and its run's input's, in the wider dtype."""
        raise NotImplementedError

    def restore(self, kept: Kept, gradient: Tensor) -> Kept:
        """The input and `tensors()`. Zeros stand for one that was not kept, as it acts linearly."""
        return kept[: 1 + len(self.differentiable)]

    def replay(self, input: Tensor, tensors: Tensors, kept: Kept) -> Tensor:
        """The forward again, in stock operators and with no side effect, for higher derivatives."""
        twin = copy.copy(self)
        for name, tensor in zip(self.differentiable, tensors, strict=True):
            setattr(twin, name, None if tensor is None else tensor.to(input.dtype))
        return twin.reference(input)

    # Fusion

    def hosts(self) -> frozenset[Part]:
        return frozenset()

    def enter(self, input: Tensor, place: Place) -> Tensor | None:
        """Of an optional step: the input for its run, or None to be left to stock."""
        return input if self.takes(input) else None

    def result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        """Of a step that others can follow: for a batch of images, unless it follows any input."""
        return sizes

    def adds(self, input: Tensor, sizes: Sequence[int], residual: Tensor, in_place: bool) -> bool:
        """Whether a step that hosts a residual takes this one. `sizes` are its own input's."""
        return (
            residual.shape == sizes
            and residual.dtype is self.result_dtype(input)
            and (
                residual.stride() == input.stride()
                or layout.is_channels_last(residual) == layout.is_channels_last(input)
            )
        )

    def applies_norm(self, input: Tensor, norm: Any) -> bool:
        """Whether a step that hosts a prologue can do so for this input."""
        return False

    def applies_gate(self) -> bool:
        return False

    def written(self) -> Tensors:
        """The buffers that it updates."""
        return ()

    def describe(self) -> Sequence[Fact]:
        """What it may have done besides its own work, once it has run."""
        return ()

    # Standing in for stock

    layers: ClassVar[tuple[type[Module], ...]] = ()
    functions: ClassVar[Mapping[object, Mapping[str, object]]] = {}  # with their defaults
    pins_layout: ClassVar[bool] = False  # it gains more than a compiler's choice of layout would

    @classmethod
    def stands_for(cls, kind: type[Module]) -> bool:
        """Whether it knows what this very class computes."""
        return kind in cls.layers

    @classmethod
    def may_lie_within(cls, block: Module) -> bool:
        """Whether the block's `forward` might make such a call, with no layer of ours."""
        return isinstance(block, cls.layers)

    @classmethod
    def refusal(cls, layer: Any) -> str | None:
        """Why it cannot stand in for a layer of such a class, as the layer is now."""
        return None

    @classmethod
    def children_after(cls, layer: Module) -> Sequence[str]:
        """Those that the layer's `forward` goes on to call, in order."""
        return ()

    @classmethod
    def from_layer(cls, layer: Any) -> "Step":
        raise NotImplementedError

    @classmethod
    def from_call(cls, function: str, arguments: Mapping[str, Any]) -> "Step":
        """For one of `functions`, by its name."""
        raise NotImplementedError

    def accepts(self, input: Tensor | None) -> bool:
        """Whether such a call is one for our kernels. Only a compiler has an input to show."""
        return True

    def result_dtype(self, input: Tensor) -> torch.dtype:
        """Of a step that hosts a residual, which must match it."""
        return input.dtype

    def is_left_to_compiler(self, input: Tensor) -> bool:
        """Whether Inductor does better with this step, unless it is part of a longer run."""
        return False

    def has_usual_strides(self, input: Tensor) -> bool:
        """Whether stock is known to lay its result out as we do."""
        return layout.is_usual(input)

    def probe(self) -> tuple["Step", Hashable]:
        """A twin that has no side effect, and what else decides the strides of stock's result."""
        return copy.copy(self), None


def records_by_function() -> dict[object, type[Step]]:
    return {call: one for one in RECORDS.values() for call in vars(one).get("functions", ())}
