"""Stop strings, against a search of the whole text after each token."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from eaglejax.tokenizer.detokenizer import StopStringFilter


def first_stop(pieces, stops):
    """A character at a time, so the one that ends first wins."""
    whole = "".join(pieces)
    for end in range(len(whole) + 1):
        for stop in stops:
            if whole[:end].endswith(stop):
                used = next(n for n in range(len(pieces) + 1) if len("".join(pieces[:n])) >= end)
                return whole[: end - len(stop)], used, stop
    return whole, len(pieces), None


@settings(max_examples=300)
@given(
    st.lists(st.text("abé", max_size=4), max_size=10),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
@example(["a", "a", "a", "b"], ["aab"])
@example(["a", "béa"], ["abéa", "é"])
@example(["aéb"], ["b", "éb"])
def test_streamed_text_adds_up_to_the_whole_and_is_never_taken_back(pieces, stops):
    stream, shown, used, found = StopStringFilter(stops), "", 0, None
    for piece in pieces:
        used += 1
        if found := stream.add(piece, may_stop=True):
            break
        shown += stream.read(final=False)
    assert (shown + stream.read(final=True), used, found) == first_stop(pieces, stops)


def test_text_is_held_only_while_it_could_become_a_stop():
    stream, shown = StopStringFilter(["abb"]), []
    for piece in ["b", "a", "b", "a", "", "é"]:
        stream.add(piece, may_stop=True)
        shown.append(stream.read(final=False))
    assert shown == ["b", "", "", "ab", "", "aé"]
