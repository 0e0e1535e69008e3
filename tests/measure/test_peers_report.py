import math

import numpy as np
import pytest

from benchmarks.peers.agreement import agreements
from benchmarks.peers.chart import draw_chart
from benchmarks.peers.race import Answer, Entrant, Race
from benchmarks.peers.report import (
    BF16,
    DEFAULTS,
    F16,
    INT8,
    Q8_0,
    REFERENCE,
    SPECULATIVE,
    exactness_table,
    ratio_table,
    speed_table,
)

TIMES = {  # seconds for a chat prompt, for a code prompt, and to the first token
    Entrant(DEFAULTS, SPECULATIVE): (2, 2, 0.5),
    Entrant(DEFAULTS): (1, 1, 0.5),
    Entrant(INT8, SPECULATIVE): (1, 2, 0.1),
    Entrant(Q8_0): (3, 5, 0.3),
    Entrant(Q8_0, "lookup"): (4, 3, 0.4),
    Entrant(F16): (9, 9, 0.2),
    Entrant(BF16): (5, 5, 0.2),
}


def races(entrants=TIMES):
    return [
        Race(name, [0], {e: Answer([1] * 6, TIMES[e][index], TIMES[e][2]) for e in entrants})
        for index, name in enumerate(["chat", "code"])
    ]


def test_speeds_are_totals_over_totals_and_differing_answers_are_counted():
    ours = Entrant("ours")
    first = {ours: Answer([1, 2], 0.5, 0.1), REFERENCE: Answer([1, 2], 1.0, 0.2)}
    second = {ours: Answer([3] * 8, 0.5, 0.2), REFERENCE: Answer([4] * 6, 1.0, 0.7)}
    table = speed_table([Race("a", [0] * 30, first), Race("b", [0] * 60, second)])
    assert table.splitlines()[2:] == [
        "| ours, plain | 4.0 | 16.0 | 10.0 | 300 | 1 of 2 |",
        f"| {REFERENCE} | 2.0 | 6.0 | 4.0 | 100 | 2 of 2 |",
    ]


def test_ratios_are_against_the_best_of_llama_cpp_in_each_column():
    assert ratio_table(races()).splitlines()[2:] == [
        "| Defaults, against Q8_0 | 1.50 | 1.50 | 1.75 | llama.cpp Q8_0, lookup |",
        "| int8, against Q8_0 | 3.00 | 1.50 | 2.33 | llama.cpp Q8_0, lookup |",
        "| Defaults, against 16 bits | 2.50 | 2.50 | 2.50 | llama.cpp BF16, plain |",
        "| Prompts at int8, against Q8_0 | 3.00 | 3.00 | 3.00 | llama.cpp Q8_0, plain |",
    ]


def test_each_precision_is_compared_with_its_own_plain_decoding():
    both = races([Entrant(DEFAULTS, SPECULATIVE), Entrant(DEFAULTS)])
    both[0].answers[Entrant(DEFAULTS)] = Answer([2], 1, 1)
    assert exactness_table(both).splitlines()[2:] == ["| eaglejax | 1 of 2 |"]


def test_a_ratio_needs_both_of_its_sides():
    assert ratio_table(races([Entrant(INT8, SPECULATIVE), Entrant(F16)])) == ""


def test_the_chart_has_our_rows_and_the_best_of_each_precision():
    figure = draw_chart(races(), "a CPU")
    shown = {label.get_text() for label in figure.axes[0].get_yticklabels()}
    assert shown == {str(entrant) for entrant in TIMES if entrant != Entrant(Q8_0)}
    assert figure.get_suptitle() == "a CPU"


def test_kl_is_from_the_reference_and_over_the_answers_tokens():
    def model(chances, shift):
        """`chances` gives that of token 0, after each token."""
        return lambda tokens, count: (
            shift + np.log([[chances[token], 1 - chances[token]] for token in tokens[-count:]])
        )

    reference, other = model({1: 0.9, 2: 0.6}, 0), model({1: 0.9, 2: 0.2}, 5)
    found = agreements(reference, {"other": other}, [([3, 1], [1, 1, 3]), ([2], [3])])["other"]
    assert found.mean_kl == pytest.approx((0.6 * math.log(3) + 0.4 * math.log(0.5)) / 4)
    assert (found.same_top_token, found.tokens) == (0.75, 4)
