from collections import Counter
from functools import partial

from benchmarks.peers.race import Answer, Entrant, run_races

COSTS = {Entrant("a"): 1, Entrant("a", "lookup"): 2, Entrant("b"): 3}  # seconds a prompt token
PROMPTS = [("odd" if n % 2 else "even", [n] * n) for n in range(1, 31)]


class Track:
    """Decoders on one clock, each slow the first time, which note when they ran."""

    def __init__(self):
        self.now, self.turns = 0.0, []
        decoders = {entrant: partial(self.answer, entrant) for entrant in COSTS}
        self.races = run_races(decoders, PROMPTS, self.sleep)

    def sleep(self, seconds):
        self.now += seconds

    def answer(self, entrant, prompt):
        is_cold = all(turn[0] != entrant for turn in self.turns)
        started, seconds = self.now, COSTS[entrant] * len(prompt) + 1000 * is_cold
        self.now += seconds
        self.turns.append((entrant, prompt, started, self.now))
        return Answer([COSTS[entrant], *prompt], seconds, 0.5)


def test_each_warm_answer_is_filed_under_its_own_decoder_and_prompt():
    races = Track().races
    assert [(race.prompt_set, race.prompt) for race in races] == PROMPTS
    for race in races:
        assert list(race.answers.items()) == [
            (entrant, Answer([cost, *race.prompt], cost * len(race.prompt), 0.5))
            for entrant, cost in COSTS.items()
        ]


def test_all_answer_one_prompt_before_any_has_the_next():
    asked = [prompt for _, prompt, *_ in Track().turns]
    assert asked == [prompt for _, prompt in [PROMPTS[0], *PROMPTS] for _ in COSTS]


def test_every_decoder_has_every_place_in_the_order():
    places = Counter((turn[0], index % len(COSTS)) for index, turn in enumerate(Track().turns))
    assert len(places) == len(COSTS) ** 2
    assert min(places.values()) >= 5


def test_threads_get_time_to_fall_asleep_between_turns():
    *_, starts, ends = zip(*Track().turns, strict=True)
    assert all(start > end + 0.01 for start, end in zip(starts[1:], ends, strict=False))
