"""What a fused run becomes in the graph of either front end."""

import operator
from collections.abc import Callable, Sequence

from torch import Tensor

from torch_ext._ops.activation import activation_code, stock_activation
from torch_ext._ops.op import Place, Step
from torch_ext._ops.run import observer
from torch_ext.fusion._matcher import Site

Changes = Sequence[tuple[str, object]]
PlainSum = tuple[Tensor, bool, bool]  # a Sum, as a graph can hold it
Run = Callable[[Tensor, Sequence[Step]], Tensor]


def arguments_for(run: Sequence[Site], source_of: Callable[[Site], object]) -> tuple[object, ...]:
    """The input, each step's source with its changes, and the sum."""
    parts = tuple((source_of(site), tuple(site.changes.items())) for site in run)
    return run[0].input, parts, run[-1].sum and tuple(run[-1].sum)


def changed(step: Step, changes: Changes) -> Step:
    if changes:
        vars(step).update(changes, has_absorbed=True)
    return step


def run_fused(run: Run, input: Tensor, steps: Sequence[Step], sum: PlainSum | None) -> Tensor:
    """Cuts the run around each optional step that is left to stock."""
    if len(steps) == 1 and not steps[0].is_optional:
        return (
            run(input, steps)
            if sum is None
            else _with_sum(run, input, steps, sum, _sizes_of(input))
        )
    first, sizes, residual = 0, _sizes_of(input), None if sum is None else sum[0]
    for index, step in enumerate(steps):
        after = steps[index + 1] if index + 1 < len(steps) else None
        if step.is_optional:
            place = Place(sizes, steps[index - 1] if index > first else None, after, residual)
            entered = step.enter(input, place) if isinstance(input, Tensor) else None
            if entered is None:
                input = step.reference(run(input, steps[first:index]) if index > first else input)
                first, sizes = index + 1, _sizes_of(input)
                if tell := observer.get():
                    tell(step, None)
                continue
            if entered is not input:
                input, sizes = entered, entered.shape
        if after is not None and (len(sizes) == 4 or (sizes and step.follows_any_input)):
            sizes = step.result_sizes(sizes)
    if sum is not None:
        return _with_sum(run, input, steps[first:], sum, sizes)
    return run(input, steps[first:]) if first < len(steps) else input


def _sizes_of(input: object) -> Sequence[int]:
    return input.shape if isinstance(input, Tensor) and not input.is_nested else ()


def _with_sum(
    run: Run, input: Tensor, steps: Sequence[Step], sum: PlainSum, sizes: Sequence[int]
) -> Tensor:
    """A residual that broadcasts, or differs in dtype or format, is added by stock."""
    (residual, is_in_place, comes_second), fields = sum, vars(steps[-1]) if steps else {}
    if (
        steps
        and type(residual) is type(input)
        and isinstance(input, Tensor)
        and residual.device == input.device
        and steps[-1].adds(input, sizes, residual, is_in_place)
    ):
        fields["residual"] = residual
        return run(input, steps)
    activation, fields["activation"] = fields.get("activation"), None
    output = run(input, steps) if steps else input
    add = operator.iadd if is_in_place else operator.add
    output = add(output, residual) if comes_second else add(residual, output)
    if activation is None:
        return output  # type: ignore[no-any-return]
    code = activation_code(steps[-1].name, activation)
    return stock_activation(output, code, fields["negative_slope"])
