"""Keeps torch.compile's cache from serving what another version of this package traced.

The cache's key holds our ops by name, and not the Python that they stand for. It also holds
Inductor's settings, one of which maps functions to their versions.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from torch_ext import _library


def _fingerprint() -> str:
    digest = hashlib.sha256(repr((_library.BUILD_INFO, _library.CUDA_LIBRARY_PROBLEM)).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_VERSION = _fingerprint()  # now, since the files may be upgraded while this process lives


def declare_version(functions: Iterable[Callable[..., object]] = ()) -> None:
    """`functions` are ours that a graph may call. Without a version they bypass the cache."""
    from torch._inductor import config

    names = ["torch_ext", *(f"{one.__module__}.{one.__name__}" for one in functions)]
    versions = dict.fromkeys(names, _VERSION)
    if not versions.items() <= config.unsafe_marked_cacheable_functions.items():
        config.unsafe_marked_cacheable_functions = (
            config.unsafe_marked_cacheable_functions | versions
        )
