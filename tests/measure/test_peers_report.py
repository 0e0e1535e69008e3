from benchmarks.peers_decoders import Answer
from benchmarks.peers_report import REFERENCE, Race, draw_chart, table

RACES = [
    Race("a", 30, {"ours": Answer([1, 2], 0.5, 0.1), REFERENCE: Answer([1, 2], 1.0, 0.2)}),
    Race("b", 60, {"ours": Answer([3] * 8, 0.5, 0.2), REFERENCE: Answer([4] * 6, 1.0, 0.7)}),
]


def test_speeds_are_totals_over_totals_and_differing_answers_are_counted():
    assert table(RACES).splitlines()[2:] == [
        "| ours | 4.0 | 16.0 | 10.0 | 300 | 1 of 2 |",
        f"| {REFERENCE} | 2.0 | 6.0 | 4.0 | 100 | 2 of 2 |",
    ]


def test_the_chart_is_a_picture(tmp_path):
    draw_chart(RACES, 0.2, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
