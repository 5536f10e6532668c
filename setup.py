"""Builds one CPU library for each instruction set, and a CUDA library.

docs/installing.md describes the variables that choose among them.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
# The CPU's kernels are built for each instruction set. Every library has all the planners.
CPU_SOURCES = sorted(
    {*SOURCES.rglob("cpu*.cpp"), *SOURCES.rglob("cpu/*.cpp")} - set(SOURCES.rglob("plan.cpp"))
)
HOST_SOURCES = sorted(set(SOURCES.rglob("*.cpp")) - set(CPU_SOURCES))
# Those that include torch's headers, which take longer to compile than most of them do.
OP_SOURCES = sorted([*SOURCES.rglob("op*.cpp"), *SOURCES.glob("common/host/*.cpp")])
FLAGS = ["-std=c++20", "-O3"]
HOST_FLAGS = [*FLAGS, "-g0", "-fvisibility=hidden", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
CPU_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
NVCC_FLAGS = [*FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["baseline"] = ["-O2"]  # few machines run its kernels, and all wait for them
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]

SCOPE = os.environ.get("TORCH_EXT_BUILD", "").strip().lower() or "all"
if SCOPE not in ("all", "native", "cpu"):
    sys.exit(f"torch_ext: expected TORCH_EXT_BUILD to be all, native or cpu, got {SCOPE!r}")

# For `make sanitize-cpu`: only this machine's instruction set, and no CUDA.
SANITIZES = bool(os.environ.get("TORCH_EXT_SANITIZE"))
LINK_FLAGS = ["-fsanitize=address,undefined"] * SANITIZES
if SANITIZES:
    HOST_FLAGS += [*LINK_FLAGS, "-fno-sanitize-recover=all", "-O1", "-g1", "-fno-wrapv"]
elif SCOPE == "native":
    CPU_FLAGS += ["-O2"]  # a third less to wait for, and kernels a few percent slower
if SANITIZES or SCOPE == "native":
    own = torch.backends.cpu.get_cpu_capability().lower()
    own = own if own in INSTRUCTION_SETS else "baseline"
    INSTRUCTION_SETS = {own: INSTRUCTION_SETS[own]}

OLDEST_NVCC = 12, 4  # the first with __maxnreg__
ARCHITECTURE_NAMES = {
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class NoCudaError(Exception):
    """Why the CUDA library is not wanted here."""


class Toolkit(NamedTuple):
    folder: Path
    release: str
    architectures: list[str]  # that it can compile for, such as sm_90


def refuse(reason: str) -> NoReturn:
    """pip hides a build's warnings, so only a failure tells that the CUDA kernels are missing."""
    sys.exit(
        f"torch_ext: the CUDA kernels cannot be built, because {reason}. "
        "To install the CPU kernels alone, set TORCH_EXT_BUILD=cpu."
    )


def visible_capabilities() -> list[str]:
    """Such as "9.0". The build's own torch may be too new for the driver, so it is not asked."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    reply = subprocess.run(query, capture_output=True, text=True).stdout
    return [one for one in re.findall(r"^\d+\.\d$", reply, re.M) if float(one) >= 8]


def find_nvcc() -> str:
    if SANITIZES or SCOPE == "cpu":
        raise NoCudaError("this build was asked for the CPU alone")
    if SCOPE == "native" and not visible_capabilities():
        raise NoCudaError("this build is for one machine, which showed no GPU from sm_80 on")
    if torch.version.cuda is None:
        raise NoCudaError(f"torch {torch.__version__} was built without CUDA")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    search = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    nvcc = shutil.which("nvcc", path=search)
    if nvcc is None and home and shutil.which("nvcc"):
        refuse(f"CUDA_HOME names {home}, which lacks the nvcc that PATH has")
    if nvcc is None:
        raise NoCudaError("nvcc was not found in " + (search if home else "PATH or CUDA_HOME"))
    return nvcc


def read_toolkit(nvcc: str) -> Toolkit:
    """nvcc is asked for its folder, since it may be a wrapper."""

    def ask(*arguments: str, pattern: str) -> list[str]:
        reply = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
        found = re.findall(pattern, reply.stdout + reply.stderr)
        return found or refuse(
            f"{nvcc} {arguments[0]} says {(reply.stderr or reply.stdout)[:200]!r}"
        )

    release = ask("--version", pattern=r"release (\d+\.\d+)")[0]
    if tuple(map(int, release.split("."))) < OLDEST_NVCC:
        refuse(
            f"they need nvcc {'.'.join(map(str, OLDEST_NVCC))} or later, and {nvcc} is {release}"
        )
    folder = Path(ask("--dryrun", "-E", "probe.cu", pattern=r"_HERE_=(.+)")[0]).resolve().parent
    return Toolkit(folder, release, ask("--list-gpu-code", pattern=r"sm_\d+"))


def default_architectures() -> str:
    visible = visible_capabilities()
    if SCOPE == "native":
        return ";".join(visible)
    # Code for 8.0 also runs on 8.6 and 8.9. Newer cards would compile the PTX at their first use.
    return ";".join(["8.0", "9.0+PTX", *(one for one in visible if float(one) >= 10)])


def gpu_architectures(toolkit: Toolkit) -> list[str]:
    """Names such as sm_90 and compute_90 (PTX). The kernels need sm_80 or later."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures()
    for name, numbers in ARCHITECTURE_NAMES.items():
        wanted = wanted.replace(name, numbers)
    names = []
    for major, minor, suffix, ptx in re.findall(r"(\d+)\.(\d)([af]?)(\+PTX)?", wanted):
        if int(major) < 8:
            continue
        if f"sm_{major}{minor}" not in toolkit.architectures:
            refuse(
                f"nvcc {toolkit.release} does not know compute capability {major}.{minor}. Use a "
                "newer one, or name other architectures in TORCH_CUDA_ARCH_LIST"
            )
        names += [f"{kind}_{major}{minor}{suffix}" for kind in ("sm", "compute")[: 1 + bool(ptx)]]
    if not names:
        refuse(f"TORCH_CUDA_ARCH_LIST={wanted} names no architecture from 8.0 on")
    return list(dict.fromkeys(names))


def host_units() -> list[Path]:
    """The host code, with all the ops as one unit. Its date is kept for ninja."""
    unit = Path("build/all_ops.cpp")
    text = "".join(f'#include "{path.relative_to(SOURCES)}"\n' for path in OP_SOURCES)
    if not unit.exists() or unit.read_text() != text:
        unit.parent.mkdir(exist_ok=True)
        unit.write_text(text)
    return [unit, *(path for path in HOST_SOURCES if path not in OP_SOURCES)]


def library(name: str, sources: list[Path], flags: dict[str, list[str]]) -> Extension:
    extension: Extension = cpp_extension.CppExtension(
        f"torch_ext.{name}",
        sorted(map(str, sources)),
        include_dirs=[str(SOURCES.resolve())],
        extra_compile_args=flags,
        extra_link_args=list(LINK_FLAGS),
        py_limited_api=True,
    )
    extension.libraries = ["torch_cpu"]
    return extension


def cuda_library(toolkit: Path, architectures: list[str]) -> Extension:
    cpp_extension.CUDA_HOME = str(toolkit)
    targets = [f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in architectures]
    extension = library(
        "_cuda",
        [*host_units(), *SOURCES.rglob("*.cu")],
        {
            "cxx": [*HOST_FLAGS, "-DUSE_CUDA"],
            "nvcc": [*NVCC_FLAGS, *targets],
        },
    )
    # A static runtime lets the library run beside whichever one torch brings. torch would refuse
    # an nvcc of another major release than its own.
    cpp_extension._check_cuda_version = lambda *_: None
    extension.library_dirs += [str(toolkit / "lib64"), str(toolkit / "lib")]
    extension.libraries += ["torch_cuda", "cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args += ["-Wl,--exclude-libs,ALL"]
    return extension


def describe_build() -> tuple[list[Extension], dict[str, object]]:
    libraries: list[Extension] = []
    for name, flags in INSTRUCTION_SETS.items():
        # The first library compiles the host code, and the others link its objects.
        sources = [*CPU_SOURCES, *([] if libraries else host_units())]
        libraries.append(
            library(f"_cpu_{name}", sources, {"cxx": [*HOST_FLAGS, *CPU_FLAGS, *flags]})
        )
    facts: dict[str, object] = {"torch": torch.__version__, "instruction_sets": [*INSTRUCTION_SETS]}
    try:
        toolkit = read_toolkit(find_nvcc())
    except NoCudaError as reason:
        print(f"torch_ext: the CUDA kernels are left out, because {reason}", file=sys.stderr)
        return libraries, {**facts, "cuda_left_out": str(reason)}
    architectures = gpu_architectures(toolkit)
    libraries.append(cuda_library(toolkit.folder, architectures))
    return libraries, {**facts, "cuda": toolkit.release, "architectures": architectures}


class Build(cpp_extension.BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        # The libraries share sources but not flags, so each keeps its own objects.
        common: str = self.build_temp
        self.build_temp: str = os.path.join(common, extension.name)
        if extension.name.startswith("torch_ext._cpu") and extension is not LIBRARIES[0]:
            folder = Path(common, LIBRARIES[0].name)
            extension.extra_objects = [
                str(folder / path.with_suffix(".o")) for path in host_units()
            ]
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = common

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath(LIBRARIES[0].name)).parent
        (package / "_build_info.json").write_text(json.dumps(FACTS))


# ninja's default of two more jobs than cores only costs memory here.
os.environ.setdefault("MAX_JOBS", str(os.cpu_count() or 1))
LIBRARIES, FACTS = describe_build()
setup(
    ext_modules=LIBRARIES,
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
