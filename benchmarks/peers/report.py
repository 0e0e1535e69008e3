"""The tables of `peers.py`."""

from collections.abc import Callable, Collection, Iterable, Mapping

from benchmarks.peers.agreement import Agreement
from benchmarks.peers.race import Entrant, Race

DEFAULTS, INT8 = "eaglejax", "eaglejax int8"
F16, BF16, Q8_0 = "llama.cpp F16", "llama.cpp BF16", "llama.cpp Q8_0"
REFERENCE = Entrant("transformers float32")
SPECULATIVE = "speculative"

Measure = Callable[[list[Race], Entrant], float]


def speed(races: list[Race], entrant: Entrant) -> float:
    answers = [race.answers[entrant] for race in races]
    return sum(len(each.tokens) for each in answers) / sum(each.seconds for each in answers)


def prompt_speed(races: list[Race], entrant: Entrant) -> float:
    seconds = sum(race.answers[entrant].first_token for race in races)
    return sum(len(race.prompt) for race in races) / seconds


def best(races: list[Race], groups: Collection[str], measure: Measure = speed) -> Entrant | None:
    entrants = (entrant for entrant in races[0].answers if entrant.group in groups)
    return max(entrants, key=lambda entrant: measure(races, entrant), default=None)


def speed_table(races: list[Race]) -> str:
    sets, entrants = _by_set(races), races[0].answers
    rows = [["Tokens a second", *sets, "Prompts"]]
    for entrant in entrants:
        speeds = [f"{speed(each, entrant):.1f}" for each in sets.values()]
        rows.append([entrant, *speeds, f"{prompt_speed(races, entrant):.0f}"])
    if REFERENCE in entrants:
        rows[0].append(f"Answers equal to {REFERENCE.group}")
        for row, entrant in zip(rows[1:], entrants, strict=True):
            equal = sum(r.answers[entrant].tokens == r.answers[REFERENCE].tokens for r in races)
            row.append(f"{equal} of {len(races)}")
    return _markdown(rows)


def ratio_table(races: list[Race]) -> str:
    """llama.cpp's best is picked afresh for each column. Ours is always the speculative row."""
    comparisons = [
        ("Defaults, against Q8_0", DEFAULTS, [Q8_0], speed),
        ("int8, against Q8_0", INT8, [Q8_0], speed),
        ("Defaults, against 16 bits", DEFAULTS, [F16, BF16], speed),
        ("Prompts at int8, against Q8_0", INT8, [Q8_0], prompt_speed),
    ]
    sets = _by_set(races)
    rows = [["Times llama.cpp's best", *sets, "Its best on all"]]
    for title, group, peers, measure in comparisons:
        ours, theirs = Entrant(group, SPECULATIVE), best(races, peers, measure)
        if theirs and ours in races[0].answers:
            ratios = (measure(s, ours) / measure(s, best(s, peers, measure)) for s in sets.values())
            rows.append([title, *(f"{ratio:.2f}" for ratio in ratios), theirs])
    return _markdown(rows)


def exactness_table(races: list[Race]) -> str:
    rows = [["Speculative answers equal to plain ones", "Count"]]
    for group in (DEFAULTS, INT8):
        if (ours := Entrant(group, SPECULATIVE)) in races[0].answers:
            equal = sum(r.answers[ours].tokens == r.answers[Entrant(group)].tokens for r in races)
            rows.append([group, f"{equal} of {len(races)}"])
    return _markdown(rows)


def agreement_table(agreements: Mapping[str, Agreement]) -> str:
    rows = [[f"Against {REFERENCE.group}", "Mean KL", "Same top token", "Tokens"]]
    for name, each in agreements.items():
        rows.append([name, f"{each.mean_kl:.5f}", f"{each.same_top_token:.1%}", each.tokens])
    return _markdown(rows)


def memory_table(peaks: Mapping[Entrant, int]) -> str:
    rows = [[entrant, f"{peak / 1e9:.2f}"] for entrant, peak in peaks.items()]
    return _markdown([["Peak memory of its process", "GB"], *rows])


def _by_set(races: list[Race]) -> dict[str, list[Race]]:
    names = dict.fromkeys(race.prompt_set for race in races)
    sets = {name: [race for race in races if race.prompt_set == name] for name in names}
    return sets | {"All": races}


def _markdown(rows: Iterable[list]) -> str:
    """Nothing, if there is only a header."""
    header, *body = rows
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
