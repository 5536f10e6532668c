"""Renders docs/reference.md from the code. `EXPECTTEST_ACCEPT=1 make test` rewrites that page."""

import inspect
import re
import textwrap
from pathlib import Path

import torch_ext

PAGE = Path(__file__).parents[1] / "docs/reference.md"
PACKAGES = "nn", "functional", "optim", "causal_conv1d"
INTRODUCTION = """\
# Reference

The signatures and docstrings of the code, as `help()` shows them. [Operators and layers](operators.md) has their limits.
[The graph API](graph.md) covers `torch_ext.graph` and `torch_ext.dtypes`.
"""


def plain_signature(value):
    parameters = inspect.signature(value).parameters.values()
    return inspect.Signature([one.replace(annotation=one.empty) for one in parameters])


def as_markdown(docstring):
    """`Args:` and `Returns:` become lists."""
    text = re.sub(r"\n {8}", " ", docstring)
    text = re.sub(r"^ {4}([\w*, ]+): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.M)
    return text.replace("Returns:\n    ", "Returns ")


def entry(name, value):
    call = textwrap.fill(f"{name}{plain_signature(value)}", 110, subsequent_indent="    ")
    return f"### {name}\n\n```text\n{call}\n```\n\n{as_markdown(inspect.getdoc(value))}\n"


def render():
    parts = [INTRODUCTION]
    for module in (torch_ext, *(getattr(torch_ext, name) for name in PACKAGES)):
        members = {name: getattr(module, name) for name in module.__all__}
        parts += [f"## {module.__name__}\n"]
        parts += [entry(name, value) for name, value in members.items() if callable(value)]
    return "\n".join(parts)
