"""The table and the chart of `peers.py`."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers_decoders import Answer

REFERENCE = "transformers float32"


@dataclass(frozen=True)
class Race:
    """Every decoder's answer to one prompt."""

    prompt_set: str
    prompt_tokens: int
    answers: dict[str, Answer]


def speed(races: list[Race], decoder: str) -> float:
    answers = [race.answers[decoder] for race in races]
    return sum(len(each.tokens) for each in answers) / sum(each.seconds for each in answers)


def prompt_speed(races: list[Race], decoder: str) -> float:
    seconds = sum(race.answers[decoder].first_token for race in races)
    return sum(race.prompt_tokens for race in races) / seconds


def table(races: list[Race]) -> str:
    names = dict.fromkeys(race.prompt_set for race in races)
    groups = {name: [race for race in races if race.prompt_set == name] for name in names}
    groups["All"] = races
    header = ["Tokens a second", *groups, "Prompts", f"Answers equal to {REFERENCE}"]
    rows = [header, ["---"] * len(header)]
    for decoder in races[0].answers:
        speeds = [f"{speed(group, decoder):.1f}" for group in groups.values()]
        equal = sum(r.answers[decoder].tokens == r.answers[REFERENCE].tokens for r in races)
        prompts = f"{prompt_speed(races, decoder):.0f}"
        rows.append([decoder, *speeds, prompts, f"{equal} of {len(races)}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_chart(races: list[Race], reading_seconds: float, path: Path) -> None:
    decoders = sorted(races[0].answers, key=lambda decoder: speed(races, decoder))
    colours = ["tab:blue" if decoder.startswith("eaglejax") else "silver" for decoder in decoders]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(decoders, [speed(races, decoder) for decoder in decoders], color=colours)
    axes.bar_label(bars, fmt="%.0f", padding=4, bbox={"color": "white", "pad": 1})
    limit = {"color": "black", "linestyle": ":", "label": "one read of the weights a token"}
    axes.axvline(1 / reading_seconds, zorder=0, **limit)
    axes.set_xlabel("Tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=120)
