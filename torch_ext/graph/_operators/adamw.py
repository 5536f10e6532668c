"""AdamW's node, which updates in place and has no result."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._ops.adamw_step import group_records
from torch_ext.dtypes import DataType
from torch_ext.graph import _memory
from torch_ext.graph._errors import expected
from torch_ext.graph._groups import Group
from torch_ext.graph._inference import expect_dim
from torch_ext.graph._lowering import Lowering, pointwise_arguments
from torch_ext.graph._memory import Memory, View
from torch_ext.graph._node import NUMBERS, Call, Node, Nodes, Operator, Result
from torch_ext.graph._tensor import tensor

Tensors = tensor | Sequence[tensor]


class AdamWNodes(Nodes):
    def adamw(
        self,
        params: Tensors,
        grads: Tensors,
        exp_avgs: Tensors,
        exp_avg_sqs: Tensors,
        is_transformeradamw: bool = False,
        *,
        max_exp_avg_sqs: Tensors | None = None,
        step: tensor | int | None = None,
        lr: tensor | float = 1e-3,
        betas: tuple[tensor | float, tensor | float] = (0.9, 0.999),
        beta1: tensor | float | None = None,
        beta2: tensor | float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        correct_bias: bool = True,
        maximize: bool = False,
        compute_data_type: Any = DataType.NOT_SET,
        name: str = "",
    ) -> None:
        """Updates the parameters and their moments in place.

        Args:
            max_exp_avg_sqs: turns amsgrad on.
            step: the number of this step, from 1. Without it, the graph counts its executions.
            eps, weight_decay: 1e-8 and 0.01 if not given, or 1e-6 and 0 for transformers' formula.
        """
        lists = dict(params=params, grads=grads, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs)
        if max_exp_avg_sqs is not None:
            lists["max_exp_avg_sqs"] = max_exp_avg_sqs
        inputs = {
            key: list(value) if isinstance(value, (list, tuple)) else [value]
            for key, value in lists.items()
        }
        usual_eps, usual_decay = (1e-6, 0.0) if is_transformeradamw else (1e-8, 1e-2)
        numbers: dict[str, Any] = {
            "lr": lr,
            "beta1": betas[0] if beta1 is None else beta1,
            "beta2": betas[1] if beta2 is None else beta2,
            **({} if step is None else {"step": step}),
        }
        options = {
            "is_transformeradamw": bool(is_transformeradamw),
            "eps": usual_eps if eps is None else eps,
            "weight_decay": usual_decay if weight_decay is None else weight_decay,
            "correct_bias": bool(correct_bias),
            "maximize": bool(maximize),
        }
        self._add(
            _ADAMW, Call("adamw", compute_data_type, name), inputs, numbers, options, results=()
        )


def _infer(node: Node) -> list[Result]:
    params = node.inputs["params"]
    if not params:
        raise ValueError(expected("one parameter or more", "none", node))
    for key, tensors in node.inputs.items():
        if key in NUMBERS:
            continue
        if len(tensors) != len(params):
            raise ValueError(expected(f"{len(params)} tensors in {key}", len(tensors), node))
        for one, param in zip(tensors, params, strict=True):
            expect_dim(node, key, one, param.get_dim())
            if key != "grads" and (one._is_result or one._value is not None):
                raise ValueError(expected(f"{key} in the caller's buffers", one, node))
    step = node.options.get("step", node.inputs["step"]._value if "step" in node.inputs else None)
    if step is not None and not step >= 1:
        raise ValueError(expected("step of 1 or more", step, node))
    return []


def _lower(lowering: Lowering, group: Group) -> None:
    inputs = group.main.inputs
    node, count = group.main, len(inputs["params"])
    options = node.options
    params, *moments = (
        [lowering.view(one) for one in inputs.get(key, ())]
        for key in ("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
    )
    pairs = zip(inputs["grads"], params, strict=True)
    grads = [lowering.staged(lowering.view(grad), param.dtype) for grad, param in pairs]
    lowering.writes += _memory.views_in([params, moments])

    # The kernel raises each parameter's counter before it reads it.
    held = lowering.target.counters.get(node)
    counters = View(Memory(4 * count, held=held), torch.float32, (count,), (1,))
    if held is None:
        operands = lowering.number(node, "step"), lowering.constant(-1)
        label = f"step of {node.name}"
        lowering.emit(label, "_pointwise", pointwise_arguments(counters, *operands, "add"))
    steps = [counters._replace(dim=(), stride=(), start=i) for i in range(count)]

    formula = "transformers" if options["correct_bias"] else "transformers_uncorrected"
    formula = formula if options["is_transformeradamw"] else "torch"
    lr, *betas = (lowering.number(node, key) for key in ("lr", "beta1", "beta2"))
    settings = {
        "lr": lr,
        "betas": betas,
        "amsgrad": moments[2],
        "maximize": options["maximize"],
    }
    settings |= {key: float(options[key]) for key in ("eps", "weight_decay")}
    scalars: list[View] = []
    records = group_records(settings, formula, count, scalars, View)
    tensors: list[Any] = [params, grads, *moments, (), steps, (), scalars]
    lowering.call("_adamw_step", *tensors, *records, *[None] * 3, 0.0, False, True)


_ADAMW = Operator(_infer, _lower)
