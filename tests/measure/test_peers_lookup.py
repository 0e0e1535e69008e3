import pytest

from benchmarks.peers.lookup import decode, look_up
from benchmarks.peers.race import MAX_TOKENS

PROMPT = [7, 8, 9]


class Model:
    """Its next token depends on all that is in its cache, so a stale entry shows."""

    def __init__(self):
        self.cache, self.steps, self.longest = [], 0, 0

    def __call__(self, tokens, start, count):
        self.cache[start:] = tokens
        self.steps, self.longest = self.steps + 1, max(self.longest, len(self.cache))
        ends = range(len(self.cache) - count + 1, len(self.cache) + 1)
        return [following(self.cache[:end])[0] for end in ends]


def following(tokens, count=1):
    text = list(tokens)
    for _ in range(count):
        text.append((31 * sum(text) + len(text)) % 10007)
    return text[len(tokens) :]


def wrong_at(position):
    return lambda tokens: [t + (i == position) for i, t in enumerate(following(tokens, 3))]


@pytest.mark.parametrize(
    ("guess", "tokens_a_step"),
    [(lambda tokens: [], 1), (wrong_at(0), 1), (wrong_at(1), 2), (wrong_at(None), 4)],
)
def test_guesses_save_steps_and_never_change_the_answer(guess, tokens_a_step):
    model = Model()
    assert decode(model, PROMPT, [], guess).tokens == following(PROMPT, MAX_TOKENS)
    assert model.steps == 1 + -(-(MAX_TOKENS - 1) // tokens_a_step)
    assert model.longest < len(PROMPT) + MAX_TOKENS


@pytest.mark.parametrize("length", [1, 3, 5])
def test_a_stop_token_ends_the_answer_even_among_accepted_guesses(length):
    expected = following(PROMPT, length)
    assert decode(Model(), PROMPT, expected[-1:], wrong_at(None)).tokens == expected


def test_lookup_prefers_the_longest_match_and_then_the_latest():
    assert look_up([1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], drafts=2, shortest=2) == [4, 5]
    assert look_up([2, 3, 4, 2, 3, 5, 6, 2, 3], drafts=2, shortest=2) == [5, 6]
    assert look_up([2, 3, 4, 2, 3, 5, 6, 2, 3], drafts=2, shortest=3) == []
