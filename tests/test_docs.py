"""The manual's code runs, its links lead somewhere, and its chart is the results' own."""

import itertools
import re
from pathlib import Path

import pytest

from benchmarks import chart

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page)], ids=lambda p: p.name)
def test_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in samples_of(page):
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
