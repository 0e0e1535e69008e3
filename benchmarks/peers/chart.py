"""The chart of `peers.py`."""

from matplotlib.figure import Figure

from benchmarks.peers.race import Race
from benchmarks.peers.report import DEFAULTS, INT8, best, speed


def draw_chart(races: list[Race], title: str) -> Figure:
    """All of our rows, and each peer's best at each precision."""
    ours = [entrant for entrant in races[0].answers if entrant.group in (DEFAULTS, INT8)]
    peers = [e for e in races[0].answers if e not in ours and e == best(races, [e.group])]
    shown = sorted([*ours, *peers], key=lambda entrant: speed(races, entrant))
    colours = ["tab:blue" if entrant in ours else "silver" for entrant in shown]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    axes = figure.subplots()
    bars = axes.barh(list(map(str, shown)), [speed(races, each) for each in shown], color=colours)
    axes.bar_label(bars, fmt="%.0f", padding=4)
    axes.set_xlabel("Tokens a second, at batch 1 (llama.cpp: its best at each precision)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
