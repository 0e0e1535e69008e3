"""The benchmark's bar chart."""

from matplotlib.figure import Figure

from benchmarks.peers.report import DEFAULTS, INT8, best, speed
from benchmarks.peers.timing import PromptResult


def draw_chart(results: list[PromptResult], title: str) -> Figure:
    """Draw all of eaglejax's variants, and each peer's best at each precision."""
    ours = [variant for variant in results[0].answers if variant.group in (DEFAULTS, INT8)]
    peers = [e for e in results[0].answers if e not in ours and e == best(results, [e.group])]
    shown = sorted([*ours, *peers], key=lambda variant: speed(results, variant))
    colours = ["tab:blue" if variant in ours else "silver" for variant in shown]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    figure.suptitle(title, fontsize="medium", wrap=True)
    axes = figure.subplots()
    bars = axes.barh(list(map(str, shown)), [speed(results, each) for each in shown], color=colours)
    axes.bar_label(bars, fmt="%.0f", padding=4)
    axes.set_xlabel("Tokens a second, at batch 1 (llama.cpp: its best at each precision)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
