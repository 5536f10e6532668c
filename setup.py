"""Builds one CPU library for each instruction set, and a CUDA library where that is possible."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
HOST_SOURCES = sorted(path for path in SOURCES.rglob("*.cpp") if not path.name.startswith("cpu"))
FLAGS = ["-std=c++20", "-O3"]
HOST_FLAGS = [*FLAGS, "-g0", "-fvisibility=hidden", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
CPU_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
NVCC_FLAGS = [*FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]

# For `make sanitize-cpu`: only this machine's instruction set, and no CUDA.
SANITIZES = bool(os.environ.get("TORCH_EXT_SANITIZE"))
LINK_FLAGS = ["-fsanitize=address,undefined"] * SANITIZES
if SANITIZES:
    HOST_FLAGS += [*LINK_FLAGS, "-fno-sanitize-recover=all", "-O1", "-g1", "-fno-wrapv"]
    own = torch.backends.cpu.get_cpu_capability().lower()
    own = own if own in INSTRUCTION_SETS else "baseline"
    INSTRUCTION_SETS = {own: INSTRUCTION_SETS[own]}

ARCHITECTURE_NAMES = {
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class NoCudaError(Exception):
    """Why the CUDA library cannot be built."""


def find_toolkit() -> tuple[Path, str]:
    """Returns the CUDA toolkit's folder and release. nvcc is asked, since it may be a wrapper."""
    if SANITIZES:
        raise NoCudaError("this build is for the CPU's sanitizers")
    if torch.version.cuda is None:
        raise NoCudaError(f"torch {torch.__version__} was built without CUDA")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    search = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    nvcc = shutil.which("nvcc", path=search)
    if nvcc is None:
        raise NoCudaError("nvcc was not found in " + (search if home else "PATH or CUDA_HOME"))

    def ask(*arguments: str, pattern: str) -> str:
        reply = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
        found = re.search(pattern, reply.stdout + reply.stderr)
        if found is None:
            raise NoCudaError(f"{nvcc} does not work: {reply.stderr.strip()}")
        return found[1]

    release = ask("--version", pattern=r"release (\d+\.\d+)")
    if release.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise NoCudaError(
            f"nvcc is CUDA {release} and torch uses CUDA {torch.version.cuda}; install a matching "
            "torch and build with `pip install --no-build-isolation .`"
        )
    return Path(ask("--dryrun", "-E", "probe.cu", pattern=r"_HERE_=(.+)")).resolve().parent, release


def gpu_architectures() -> list[str]:
    """Names such as sm_90 and compute_90 (PTX). The kernels need sm_80 or later."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0;9.0+PTX"
    for name, numbers in ARCHITECTURE_NAMES.items():
        wanted = wanted.replace(name, numbers)
    names = []
    for major, minor, ptx in re.findall(r"(\d+)\.(\d[af]?)(\+PTX)?", wanted):
        if int(major) >= 8:
            names += [f"sm_{major}{minor}"] + [f"compute_{major}{minor}"] * bool(ptx)
    if not names:
        raise NoCudaError(f"TORCH_CUDA_ARCH_LIST={wanted} names no architecture from 8.0 on")
    return list(dict.fromkeys(names))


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
        [*HOST_SOURCES, *SOURCES.rglob("*.cu")],
        {
            "cxx": [*HOST_FLAGS, "-DUSE_CUDA"],
            "nvcc": [*NVCC_FLAGS, *targets],
        },
    )
    # A static runtime lets the library run beside whichever one torch brings.
    extension.library_dirs += [str(toolkit / "lib64"), str(toolkit / "lib")]
    extension.libraries += ["torch_cuda", "cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args += ["-Wl,--exclude-libs,ALL"]
    return extension


def describe_build() -> tuple[list[Extension], dict[str, object]]:
    libraries: list[Extension] = []
    for name, flags in INSTRUCTION_SETS.items():
        # The first library compiles the host code, and the others link its objects.
        sources = [*SOURCES.rglob("cpu*.cpp"), *([] if libraries else HOST_SOURCES)]
        libraries.append(
            library(f"_cpu_{name}", sources, {"cxx": [*HOST_FLAGS, *CPU_FLAGS, *flags]})
        )
    facts: dict[str, object] = {"torch": torch.__version__}
    try:
        (toolkit, release), architectures = find_toolkit(), gpu_architectures()
    except NoCudaError as reason:
        print(f"torch_ext: the CUDA kernels are left out, because {reason}", file=sys.stderr)
        return libraries, {**facts, "cuda_left_out": str(reason)}
    libraries.append(cuda_library(toolkit, architectures))
    return libraries, {**facts, "cuda": release, "architectures": architectures}


class Build(cpp_extension.BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        # The libraries share sources but not flags, so each keeps its own objects.
        common: str = self.build_temp
        self.build_temp: str = os.path.join(common, extension.name)
        if extension.name.startswith("torch_ext._cpu") and extension is not LIBRARIES[0]:
            folder = Path(common, LIBRARIES[0].name)
            extension.extra_objects = [
                str(folder / path.with_suffix(".o")) for path in HOST_SOURCES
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
