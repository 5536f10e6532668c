"""What our layers share, whether they were built as ours or converted by `accelerate`."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from torch_ext._ops import stand_in
from torch_ext._ops.activation import describe_activation
from torch_ext._ops.op import Step
from torch_ext._ops.run import call

STOCK_CLASSES: dict[type[Module], type[Module]] = {}  # from each of our layers that has a record
CONVERSIONS: dict[type[Module], type["Layer"]] = {}  # from those whose layers `accelerate` converts


class Layer(Module):
    """A subclass that names its `record` takes the place of its last base, a stock class."""

    _record: ClassVar[type[Step]]
    _stock: ClassVar[type[Module]]
    _is_converted = False  # if so, it computes just what that class does

    def __init_subclass__(
        cls, record: type[Step] | None = None, converts: bool = True, **others: object
    ) -> None:
        super().__init_subclass__(**others)
        if record is not None:
            cls._record, cls._stock = record, STOCK_CLASSES.setdefault(cls, cls.__bases__[-1])
        if record is not None and converts:
            CONVERSIONS[cls._stock] = cls
            stand_in.is_patched(cls._stock)  # so that a compiler need not trace the first look

    def _own_step(self) -> Step:
        return self._record.from_layer(self)

    def _step(self) -> Step | None:
        if self._is_converted:
            return stand_in.step_for(self._record, self._stock, self)
        return self._own_step()

    def forward(self, input: Tensor) -> Tensor:
        if not self._is_converted:
            return call(input, self._own_step())
        output = stand_in.call_for_stock(input, self._step())
        return self._stock.forward(self, input) if output is None else output


class Default:
    """An attribute of our layer that yields to a user's own of that name, child or parameter."""

    def __init__(self, value_of: Callable[[Any], object]) -> None:
        self._value_of = value_of

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Module | None, owner: type) -> Any:
        if layer is None:
            return self
        try:
            return Module.__getattr__(layer, self._name)
        except AttributeError:
            return self._value_of(layer)


class ActivatedLayer(Layer):
    # A converted layer applies no activation, whatever it holds by these names.
    activation: Any = Default(lambda _: None)
    negative_slope: Any = Default(lambda _: 0.01)

    def _own_step(self) -> Step:
        step = super()._own_step()
        vars(step).update(activation=self.activation, negative_slope=self.negative_slope)
        return step

    def extra_repr(self) -> str:
        stock: str = super().extra_repr()
        if self._is_converted:
            return stock
        return stock + describe_activation(self.activation, self.negative_slope)
