"""A graph as JSON. Its nodes are stored as the calls that made them, and read by making those."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torch_ext.dtypes import DataType
from torch_ext.graph._declaration import Declaration
from torch_ext.graph._errors import expected
from torch_ext.graph._node import Node
from torch_ext.graph._operators import KINDS
from torch_ext.graph._tensor import tensor

_FORMAT, _VERSION = "torch_ext.graph", 1


class Choice(NamedTuple):
    """Which plan was chosen."""

    fuses: bool
    choice: int


def write(
    graph: Declaration,
    device: torch.device,
    counters: Mapping[Node, torch.Tensor],
    plan: Choice | None,
) -> str:
    def uids(value: Any) -> Any:
        return [*map(uids, value)] if isinstance(value, list) else value.get_uid()

    return json.dumps(
        {
            "format": _FORMAT,
            "version": _VERSION,
            "name": graph.get_name(),
            "data_types": [one.name for one in (*graph._defaults, graph._compute)],
            "device": device.type,
            "tensors": [_record_of(one) for one in graph._tensors],
            "nodes": [
                {
                    "kind": node.kind,
                    "name": node.name,
                    "compute_data_type": node.compute.name,
                    "inputs": {key: uids(value) for key, value in node.inputs.items()},
                    "options": node.options,
                    "outputs": uids(node.outputs),
                    **({"steps_taken": int(counters[node][0])} if node in counters else {}),
                }
                for node in graph._nodes
            ],
            "plan": plan and plan._asdict(),
        }
    )


def read(graph: Declaration, data: Any, restore_plan: Callable[[bool, int], None]) -> None:
    """Fills an empty graph, which is of no use if this raises."""
    try:
        stored = json.loads(bytes(data) if isinstance(data, (list, memoryview)) else data)
        format, version = stored["format"], stored["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(expected("a whole serialized graph", f"something else: {error}")) from None
    if format != _FORMAT or type(version) is not int or not 1 <= version <= _VERSION:
        got = f"{format!r} version {version!r}; a newer torch_ext may read it"
        raise ValueError(expected(f"format {_FORMAT!r} version {_VERSION}", got))
    try:
        _replay(graph, stored)
        if (plan := stored["plan"]) is not None:
            restore_plan(bool(plan["fuses"]), min(max(int(plan["choice"]), 0), 63))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(expected("a sound serialized graph", repr(error))) from None


def _record_of(one: tensor) -> dict[str, Any]:
    return {
        "uid": one.get_uid(),
        "name": one.get_name(),
        "dim": None if one._dim is None else one.get_dim(),
        "stride": None if one._has_either_layout else one.get_stride() or None,
        "data_type": one.get_data_type().name,
        "output": one.get_output(),
        "by_value": one._is_host_number,
        "value": one.get_value(),
    }


def _declare(one: tensor, record: dict[str, Any]) -> tensor:
    one.set_uid(record["uid"]).set_name(record["name"]).set_output(record["output"])
    one.set_data_type(DataType[record["data_type"]]).set_is_pass_by_value(record["by_value"])
    for key in ("dim", "stride", "value"):
        if record[key] is not None:
            getattr(one, f"set_{key}")(record[key])
    return one


def _replay(graph: Declaration, stored: dict[str, Any]) -> None:
    io, intermediate, compute = (DataType[name] for name in stored["data_types"])
    graph.set_io_data_type(io).set_intermediate_data_type(intermediate)
    graph.set_compute_data_type(compute).set_name(stored["name"])
    graph._device = graph._device or torch.device({"cpu": "cpu", "cuda": "cuda"}[stored["device"]])
    records = {record["uid"]: record for record in stored["tensors"]}
    results = {uid for node in stored["nodes"] for uid in node["outputs"]}
    tensors = {
        uid: graph._adopt(_declare(tensor(), record))
        for uid, record in records.items()
        if uid not in results
    }

    def find(uids: Any) -> Any:
        return [*map(find, uids)] if isinstance(uids, list) else tensors[uids]

    for record in stored["nodes"]:
        if record["kind"] not in KINDS:
            raise KeyError(record["kind"])
        inputs = {key: find(uids) for key, uids in record["inputs"].items()}
        common = {
            "name": record["name"],
            "compute_data_type": DataType[record["compute_data_type"]],
        }
        getattr(graph, record["kind"])(**inputs, **record["options"], **common)
        node = graph._nodes[-1]
        for uid, output in zip(record["outputs"], node.outputs, strict=True):
            tensors[uid] = _declare(output, records[uid])
        graph._steps_taken[node] = max(float(record.get("steps_taken", 0)), 0)
