"""The manual's code runs, its links lead somewhere, and its reference and chart are up to date."""

import inspect
import itertools
import os
import re
from pathlib import Path

import pytest

import torch_ext
from benchmarks import chart
from tests import reference
from tests.checks import kernel_ops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.S)


WITH_SAMPLES = [p for p in PAGES if samples_in(p.read_text()) and p.name != "recipes.md"]
PREAMBLE, *_SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")
RECIPES = dict(section.split("\n", 1) for section in _SECTIONS)
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("title", RECIPES)
@pytest.mark.filterwarnings("ignore")
def test_recipe(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_RANK.items() if "DDP" in title else ():
        monkeypatch.setenv(name, value)
    names = {}
    with kernel_ops() as called:
        for section in (PREAMBLE, RECIPES[title]):
            exec(*samples_in(section), names)
    assert called


def test_reference_is_the_codes():
    if os.environ.get("EXPECTTEST_ACCEPT"):
        reference.PAGE.write_text(reference.render())
    assert reference.PAGE.read_text() == reference.render()


@pytest.mark.parametrize("name", torch_ext.nn.__all__)
def test_every_layer_has_help_of_its_own(name):
    summary, details = inspect.cleandoc(vars(getattr(torch_ext.nn, name))["__doc__"]).split(
        "\n\n", 1
    )
    assert summary.endswith(".") and details


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in samples_in(page.read_text()):
        exec(compile(sample, str(page), "exec"), names)
    assert names.keys() & {"torch_ext", "cudnn"}


@pages
def test_links_and_commands_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target
    for target in re.findall(r"(?:`|^)make ([\w-]+)", text, re.M):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M), target
    for module in re.findall(r"python -m ((?:examples|benchmarks)\.\w+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module


def test_chart_is_up_to_date():
    drawn = chart.PICTURE.read_text()
    for batch, contender in itertools.product(chart.BATCHES, chart.CONTENDERS):
        bars = chart.read_bars(batch, contender)
        assert bars and all(f">{bar.model}<" in drawn and f">{bar.label}<" in drawn for bar in bars)
