"""Reading text as people really save it, a piece at a time, so that a file may be of any size."""

import codecs
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, groupby
from pathlib import Path
from typing import Any, NamedTuple

from eaglejax.errors import EaglejaxError, about
from eaglejax.utils.keys import RepeatedKeyError, folded, parse_json, with_known_keys
from eaglejax.utils.tables import TABLE_SUFFIXES, is_header, table_rows

PIECE_SIZE = 1 << 16  # characters: a whole JSON array may be on one line

_UNDECODED = re.compile("[\ud800-\udfff]")
_ARRAY_START = re.compile(r'\s*\[\s*($|\{\s*("|$))')


class Piece(NamedTuple):
    """A line, or part of a long one."""

    line: int
    text: str


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name a file or folder that the system will not let us read."""
    try:
        yield
    except OSError as error:
        raise EaglejaxError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its mark. Every line ends in a plain newline."""
    return "".join(piece.text for piece in _pieces(path))


def stream_records(
    path: Path, keys: Collection[str], typed: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record of a JSON, JSON Lines, table or text file, after the place where it starts.

    The file's name says which it is, or else its first line. A string or a line of text becomes
    `{"prompt": text}`. `keys` are those that the caller knows, which may be in any spelling,
    but only once. In a table, those of them that are `typed` hold numbers or other JSON.
    """
    suffix = path.suffix.lower()
    pieces = dropwhile(lambda piece: not piece.text.strip(), _pieces(path))
    if (first := next(pieces, None)) is None:
        return
    everything = chain([first], pieces)
    values: Iterator[tuple[int, Any]]
    if suffix in TABLE_SUFFIXES or ("json" not in suffix and is_header(first.text)):
        values = table_rows(_whole_lines(everything), path, keys, typed)
    elif suffix == ".json" or _ARRAY_START.match(first.text):
        values = _json_items(everything, path)
    elif suffix in (".jsonl", ".ndjson") or _starts_a_record(first.text, keys):
        values = _json_lines(everything, path)
    else:
        values = _lines(everything)
    for line, value in values:
        source = f"{path}, line {line}"
        if not isinstance(value, str | dict):
            raise EaglejaxError(f"{source}: each line must be a JSON object or string")
        named = {"prompt": value} if isinstance(value, str) else value
        with about(source):
            record = with_known_keys(named, keys)
        yield source, record


def _pieces(path: Path) -> Iterator[Piece]:
    with reading(path), path.open("rb") as file:
        if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = io.TextIOWrapper(file, "utf-16", errors="replace")
        else:  # bad bytes are kept, so that their line can be named
            text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
        line = 1
        while piece := text.readline(PIECE_SIZE):
            if _UNDECODED.search(piece):
                raise EaglejaxError(f"{path}, line {line}: not UTF-8; save the file as UTF-8")
            if "\0" in piece:
                raise EaglejaxError(f"{path} is not a text file; save it as UTF-8")
            yield Piece(line, piece.removesuffix("\x1a"))  # DOS tools end a file with Ctrl-Z
            line += piece.endswith("\n")


def _starts_a_record(text: str, keys: Collection[str]) -> bool:
    names = map(folded, re.findall(r'"([\w -]+)"\s*:', text))
    return text.lstrip().startswith("{") and not set(map(folded, keys)).isdisjoint(names)


def _whole_lines(pieces: Iterable[Piece]) -> Iterator[tuple[int, str]]:
    """Each file that was joined to this one may have brought its own byte-order mark."""
    for line, parts in groupby(pieces, lambda piece: piece.line):
        yield line, "".join(part.text for part in parts).removeprefix("\ufeff")


def _lines(pieces: Iterable[Piece]) -> Iterator[tuple[int, Any]]:
    return ((line, text.strip()) for line, text in _whole_lines(pieces) if text.strip())


def _json_lines(pieces: Iterable[Piece], path: Path) -> Iterator[tuple[int, Any]]:
    for line, text in _lines(pieces):
        try:
            yield line, parse_json(text)
        except RepeatedKeyError as error:
            raise EaglejaxError(f"{path}, line {line}: {error}") from error
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise EaglejaxError(
                f"{path}, line {line}: each line must be one JSON record ({problem})"
            ) from error


def _json_items(pieces: Iterable[Piece], path: Path) -> Iterator[tuple[int, Any]]:
    """The items of an array, or values that follow each other with no array around them."""
    import ijson

    in_array = False
    open_keys: list[set[str]] = []  # those seen so far, in each object or array that is open
    for line, event, value in _json_events(pieces, path):
        if not open_keys and event == ("end_array" if in_array else "start_array"):
            in_array = not in_array
            continue
        if not open_keys:
            start, builder = line, ijson.ObjectBuilder()
        builder.event(event, value)
        if event in ("start_map", "start_array"):
            open_keys.append(set())
        elif event in ("end_map", "end_array"):
            open_keys.pop()
        elif event == "map_key":
            if value in open_keys[-1]:
                raise EaglejaxError(f"{path}, line {line}: {RepeatedKeyError.of(value, value)}")
            open_keys[-1].add(value)
        if not open_keys:
            yield start, builder.value


def _json_events(pieces: Iterable[Piece], path: Path) -> Iterator[tuple[int, str, Any]]:
    import ijson

    events, line = ijson.sendable_list(), 1
    parser = ijson.basic_parse_coro(events, multiple_values=True, use_float=True)
    try:
        for line, text in pieces:
            if text:  # nothing at all would stand for the end
                parser.send(text.encode())
            yield from ((line, event, value) for event, value in events)
            events.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        problem = str(error).splitlines()[0]
        raise EaglejaxError(f"{path}, line {line}: not valid JSON ({problem})") from error
    yield from ((line, event, value) for event, value in events)
