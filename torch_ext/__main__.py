"""The command line: `python -m torch_ext` with `info`, `explain MODEL` or `bench MODEL`."""

import argparse
import platform
import sys

import torch

import torch_ext
from torch_ext import _bench, _library, _workload


def _info(_: argparse.Namespace) -> int:
    built = _library.BUILD_INFO
    cuda = _library.CUDA_LIBRARY_PROBLEM or f"loaded, built with CUDA {built.get('cuda')}"
    lines = {
        "torch_ext": torch_ext.__version__,
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (built against {built.get('torch')})",
        "CPU library": f"loaded, instruction set {_library.INSTRUCTION_SET}",
        "CUDA library": cuda,
        "GPU architectures": ", ".join(built.get("architectures", ["none"])),
    }
    problems = [_library.gpu_problem(index) for index in range(torch.cuda.device_count())]
    for index, problem in enumerate(problems):
        verdict = f"not covered. {problem}" if problem else "covered"
        lines[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}, {verdict}"
    if not problems:
        lines["GPUs"] = "none found"
    for name, value in lines.items():
        print(f"{name:<19}{value}")
    return int(any(problems))


def _explain(arguments: argparse.Namespace) -> int:
    workload = _workload.Workload.of(arguments, default_batch=2)
    with _workload.failing_politely(workload), torch.set_grad_enabled(not workload.infers):
        model, input = workload.create()
        with workload.autocast():
            torch_ext.explain(model, input)
    return 0


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_ext")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "show what is built and loaded; exit with 1 if a GPU is not covered"
    commands.add_parser("info", help=summary).set_defaults(run=_info)
    summary = "say what accelerate makes of a model's layers"
    explain = commands.add_parser("explain", help=summary, description=summary)
    _workload.add_arguments(explain)
    explain.set_defaults(run=_explain)
    summary = "time a model's step: stock, compiled and ours"
    bench = commands.add_parser("bench", help=summary, description=summary)
    _bench.add_arguments(bench)
    bench.set_defaults(run=_bench.main)
    arguments = parser.parse_args()
    return int(arguments.run(arguments))


if __name__ == "__main__":
    sys.exit(_main())
