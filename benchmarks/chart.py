"""Draws the README's chart from the files in results/."""

import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
PICTURE = Path(__file__).parents[1] / "docs/speed-ups.svg"
Bars = list[tuple[str, float]]


def read_bars() -> dict[str, Bars]:
    def table(name: str, title: str) -> Any:
        return json.loads((RESULTS / f"{name}_cuda.json").read_text())[title]

    def steps(title: str) -> Bars:
        rows = (row for row in table("models", title) if row["step"] == "training")
        return [(row["model"], row["vs stock, device"]) for row in rows if row["batch"] > 2]

    return {
        "accelerate, against eager": steps("accelerate against eager"),
        'backend="torch_ext", against torch.compile': steps("Our backend against torch.compile"),
    }


def main() -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torch_ext"})
    groups = read_bars()
    figure, panels = pyplot.subplots(1, len(groups), figsize=(10, 2.6), sharex=True, sharey=True)
    for panel, (title, bars) in zip(panels, groups.items(), strict=True):
        labels, values = zip(*bars, strict=True)
        drawn = panel.barh(labels, [value - 1 for value in values], left=1, color="#2f6fb0")
        panel.bar_label(drawn, [f"{value:.2f}x" for value in values], padding=3)
        panel.set_xscale("log")
        panel.set_xticks([1, 2, 4, 8], ["1x", "2x", "4x", "8x"])
        panel.minorticks_off()
        panel.margins(x=0.2)
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    hardware = json.loads((RESULTS / "models_cuda.json").read_text())["hardware"].partition(",")[0]
    figure.supxlabel(f"Speed-up of a training step, in device time on an {hardware}", fontsize=10)
    figure.tight_layout()
    figure.savefig(PICTURE, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
