import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers.decoders import ByteFallback

from eaglejax.engine.text import LONGEST_WAIT, TextStream

PIECES = [b"a", b"b", b"ab", b" a", b"", b"\xc3", b"\xa9", b"a\xe2", b"\x82", b"\xacb"]
PIECES += [bytes([byte]) for byte in "😀".encode()]


def decode(tokens):
    """Like SentencePiece, it drops a leading space."""
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace").removeprefix(" ")


def whole_text(tokens, stops):
    """Decode everything afresh after each token."""
    for count in range(1, len(tokens) + 1):
        text = decode([1, *tokens[:count]])[1:].rstrip("\ufffd")
        if found := [text.index(stop) for stop in stops if stop in text]:
            return text[: min(found)], count
    return decode([1, *tokens])[1:], len(tokens)


@settings(max_examples=400)
@given(
    st.lists(st.integers(0, len(PIECES) - 1), max_size=14),
    st.lists(st.text("abé€ ", min_size=1, max_size=4), max_size=2),
)
@example([5, 6, 7, 8, 9], [])
@example([0, 0, 0, 1], ["aab"])
@example([5, 6, 7, 8, 9], ["éa€"])
def test_streamed_text_adds_up_to_the_whole_and_is_never_taken_back(tokens, stops):
    stream, shown, used = TextStream(decode, [1], stops), "", 0
    for token in tokens:
        used += 1
        if stream.add(token, may_stop=True):
            break
        shown += stream.read(final=False)
        assert not shown.endswith("\ufffd") or stops
    assert (shown + stream.read(final=True), used) == whole_text(tokens, stops)


def test_text_is_held_only_while_it_could_become_a_stop():
    stream, pieces = TextStream(decode, [1], ["abb"]), []
    for token in [1, 0, 1, 0, 5, 6]:
        stream.add(token, may_stop=True)
        pieces.append(stream.read(final=False))
    assert pieces == ["b", "", "", "ab", "", "aé"]


def streamed(decoder, prompt, tokens):
    """The text shown along the way, and what is left for the end."""
    stream, shown = TextStream(decoder, prompt, []), ""
    for token in tokens:
        stream.add(token, may_stop=True)
        shown += stream.read(final=False)
    return shown, stream.read(final=True)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, len(PIECES) - 1), st.integers(1, 40)), max_size=8))
def test_long_runs_of_broken_characters_add_up_to_the_whole(runs):
    tokens = [token for token, count in runs for _ in range(count)]
    assert "".join(streamed(decode, [1], tokens)) == decode([1, *tokens])[1:]


def test_a_character_after_broken_ones_is_not_split():
    for broken in range(2 * LONGEST_WAIT):
        shown, _ = streamed(decode, [1], [6] * broken + [10, 11, 12, 13])
        assert shown == "\ufffd" * broken + "😀"


def spelt(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


@pytest.mark.parametrize("broken", [["<0xA9>"], ["\ufffd"], spelt("\ufffd")])
@pytest.mark.parametrize("after", ["€€€€", "😀"])
def test_text_after_broken_characters_is_whole_with_byte_fallback(broken, after):
    """There each pending byte shows as U+FFFD, and one bad byte spoils its whole run."""
    whole = ByteFallback().decode
    for count in range(3 * LONGEST_WAIT):
        tokens = [*broken * count, *spelt(after), " ok"]
        assert "".join(streamed(whole, [" a"], tokens)) == whole(tokens)


def decoded_sizes(piece):
    sizes = []
    stream = TextStream(lambda tokens: (sizes.append(len(tokens)), decode(tokens))[1], [1], [])
    for _ in range(200):
        stream.add(PIECES.index(piece), may_stop=True)
    return sizes


def test_a_run_of_special_tokens_costs_no_more_for_each():
    assert max(decoded_sizes(b"")) == 2


@pytest.mark.parametrize("piece", [b"\xa9", b"\xc3", b"a\xe2"])
def test_a_run_of_tokens_that_finish_no_character_costs_no_more_for_each(piece):
    sizes = decoded_sizes(piece)
    assert max(sizes[-100:]) <= max(sizes[:-100]) < 30
