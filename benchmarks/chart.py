"""Draws the README's chart from results/wall_cuda.json."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench_wall import BATCHES

RESULTS = Path(__file__).parent / "results/wall_cuda.json"
PICTURE = Path(__file__).parents[1] / "docs/speed-ups.svg"


class Contender(NamedTuple):
    column: str
    title: str
    colour: str


CONTENDERS = (
    Contender("stock", "stock eager", "#b0b0b0"),
    Contender("compiled", 'torch.compile(mode="reduce-overhead")', "#e0a040"),
    Contender("ours", "accelerate(model, cuda_graphs=True)", "#2f6fb0"),
)


class Bar(NamedTuple):
    model: str
    milliseconds: float
    label: str


def read_bars(batch: int, contender: Contender) -> list[Bar]:
    """For the models that every contender ran."""
    bars = []
    for row in json.loads(RESULTS.read_text())[f"Batch {batch}"]:
        if "ms, compiled" in row:
            step, start = row[f"ms, {contender.column}"], row.get(f"start s, {contender.column}")
            wait = "" if start is None else f", after {start:.{int(start < 10)}f} s"
            bars.append(Bar(row["model"], step, f"{step:.1f} ms{wait}"))
    return bars


def main() -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torch_ext"})
    figure, panels = pyplot.subplots(
        1, len(BATCHES), figsize=(10, 4.8), sharex=True, sharey=True, layout="constrained"
    )
    for panel, batch in zip(panels, BATCHES, strict=True):
        for row, contender in enumerate(CONTENDERS):
            models, steps, labels = zip(*read_bars(batch, contender), strict=True)
            places = [place + (row - 1) * 0.28 for place in range(len(models))]
            drawn = panel.barh(places, steps, 0.27, color=contender.colour, label=contender.title)
            panel.bar_label(drawn, labels, padding=3, fontsize=8)
        panel.set_yticks(range(len(models)), models)
        panel.margins(x=0.25)
        panel.set_title(f"Batch {batch}", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(CONTENDERS), frameon=False)
    hardware = json.loads(RESULTS.read_text())["hardware"].partition(",")[0]
    meaning = f"Wall time of a training step on an {hardware}, and the wait for the first fast one"
    figure.supxlabel(meaning, fontsize=10)
    figure.savefig(PICTURE, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
