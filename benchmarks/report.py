"""The command line and the result files that all benchmarks share."""

import argparse
import json
import platform
import re
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]


def parse_arguments(description: str | None, **numbers: str) -> argparse.Namespace:
    """`numbers` are a benchmark's own options, with their help. Each defaults to 1."""
    parser = argparse.ArgumentParser(description=description)
    for name, text in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=1, help=text)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows that match")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write JSON and a table")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    if arguments.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot capture the default one
    return arguments


def _hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    capability = torch.backends.cpu.get_cpu_capability()
    name = model[1] if model else platform.machine()
    return f"{name}, {capability}, {torch.get_num_threads()} threads"


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def _cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if "efficiency" in column:
        return f"{value:.0%}"
    return f"{value:.2f}x" if column.startswith("vs ") else f"{value:.{1 if value >= 10 else 2}f}"


def show_progress(record: Record) -> Record:
    print("  ".join(f"{name} {_cell(name, value)}" for name, value in record.items()), flush=True)
    return record


def geometric_means(records: Iterable[Record], key: str) -> list[Record]:
    """Means of the efficiency and the speed-ups, for each value of column `key`."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return [
        {"group": name, "rows": len(group)}
        | {
            column: statistics.geometric_mean(record[column] for record in group)
            for column in group[0]
            if column == "efficiency" or column.startswith("vs ")
            if all(column in record for record in group)
        }
        for name, group in groups.items()
    ]


def _table(records: Sequence[Record]) -> str:
    columns = list(dict.fromkeys(column for record in records for column in record))
    cells = [[_cell(column, record.get(column)) for column in columns] for record in records]
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *cells])


def publish(
    name: str,
    arguments: argparse.Namespace,
    tables: dict[str, list[Record]],
    script: str | None = None,
) -> None:
    setting = {
        "hardware": _hardware(arguments.device),
        "torch": str(torch.__version__),
        "commit": arguments.commit or _commit(),
        "command": f"python -m benchmarks.{script or f'bench_{name}'} --device {arguments.device}"
        + " --no-compile" * arguments.no_compile
        + f" --only '{arguments.only}'" * bool(arguments.only)
        + (f" --seed {arguments.seed}" if "seed" in arguments else ""),
    }
    text = "# {}\n\n{hardware}; torch {torch}; commit {commit}.\n\n`{command}`\n".format(
        name, **setting
    )
    text += "".join(f"\n## {title}\n\n{_table(rows)}" for title, rows in tables.items() if rows)
    print(text)
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
        stem = arguments.output / f"{name}_{arguments.device}"
        rounded = json.loads(json.dumps(tables), parse_float=lambda x: float(f"{float(x):.5g}"))
        stem.with_suffix(".json").write_text(json.dumps(setting | rounded, indent=1) + "\n")
        stem.with_suffix(".md").write_text(text)
