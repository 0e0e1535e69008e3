"""The benchmark's Markdown tables."""

from collections.abc import Callable, Collection, Iterable, Mapping

from benchmarks.peers.agreement import Agreement
from benchmarks.peers.timing import PromptResult, Variant

DEFAULTS, INT8 = "eaglejax", "eaglejax int8"
F16, BF16, Q8_0 = "llama.cpp F16", "llama.cpp BF16", "llama.cpp Q8_0"
REFERENCE = Variant("transformers float32")
SPECULATIVE = "speculative"

Measure = Callable[[list[PromptResult], Variant], float]


def speed(results: list[PromptResult], variant: Variant) -> float:
    answers = [result.answers[variant] for result in results]
    return sum(len(each.tokens) for each in answers) / sum(each.seconds for each in answers)


def prompt_speed(results: list[PromptResult], variant: Variant) -> float:
    seconds = sum(result.answers[variant].first_token for result in results)
    return sum(len(result.prompt) for result in results) / seconds


def best(
    results: list[PromptResult], groups: Collection[str], measure: Measure = speed
) -> Variant | None:
    variants = (variant for variant in results[0].answers if variant.group in groups)
    return max(variants, key=lambda variant: measure(results, variant), default=None)


def speed_table(results: list[PromptResult]) -> str:
    sets, variants = _by_set(results), results[0].answers
    rows = [["Tokens a second", *sets, "Prompts"]]
    for variant in variants:
        speeds = [f"{speed(each, variant):.1f}" for each in sets.values()]
        rows.append([variant, *speeds, f"{prompt_speed(results, variant):.0f}"])
    if REFERENCE in variants:
        rows[0].append(f"Answers equal to {REFERENCE.group}")
        for row, variant in zip(rows[1:], variants, strict=True):
            equal = sum(r.answers[variant].tokens == r.answers[REFERENCE].tokens for r in results)
            row.append(f"{equal} of {len(results)}")
    return _markdown(rows)


def ratio_table(results: list[PromptResult]) -> str:
    """Compare our speculative variants with llama.cpp's best, picked afresh for each column."""
    comparisons = [
        ("Defaults, against Q8_0", DEFAULTS, [Q8_0], speed),
        ("int8, against Q8_0", INT8, [Q8_0], speed),
        ("Defaults, against 16 bits", DEFAULTS, [F16, BF16], speed),
        ("Prompts at int8, against Q8_0", INT8, [Q8_0], prompt_speed),
    ]
    sets = _by_set(results)
    rows = [["Times llama.cpp's best", *sets, "Its best on all"]]
    for title, group, peers, measure in comparisons:
        ours, theirs = Variant(group, SPECULATIVE), best(results, peers, measure)
        if theirs and ours in results[0].answers:
            ratios = (measure(s, ours) / measure(s, best(s, peers, measure)) for s in sets.values())
            rows.append([title, *(f"{ratio:.2f}" for ratio in ratios), theirs])
    return _markdown(rows)


def exactness_table(results: list[PromptResult]) -> str:
    rows = [["Speculative answers equal to plain ones", "Count"]]
    for group in (DEFAULTS, INT8):
        if (ours := Variant(group, SPECULATIVE)) in results[0].answers:
            equal = sum(r.answers[ours].tokens == r.answers[Variant(group)].tokens for r in results)
            rows.append([group, f"{equal} of {len(results)}"])
    return _markdown(rows)


def agreement_table(agreements: Mapping[str, Agreement]) -> str:
    rows = [[f"Against {REFERENCE.group}", "Mean KL", "Same top token", "Tokens"]]
    for name, each in agreements.items():
        rows.append([name, f"{each.mean_kl:.5f}", f"{each.same_top_token:.1%}", each.tokens])
    return _markdown(rows)


def memory_table(peaks: Mapping[Variant, int]) -> str:
    rows = [[variant, f"{peak / 1e9:.2f}"] for variant, peak in peaks.items()]
    return _markdown([["Peak memory of its process", "GB"], *rows])


def _by_set(results: list[PromptResult]) -> dict[str, list[PromptResult]]:
    names = dict.fromkeys(result.prompt_set for result in results)
    sets = {name: [result for result in results if result.prompt_set == name] for name in names}
    return sets | {"All": results}


def _markdown(rows: Iterable[list]) -> str:
    """Format a table, or return "" if there is only a header."""
    header, *body = rows
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
