"""Stream records from users' JSON, JSON Lines, CSV and text files, which may be of any size."""

import codecs
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, groupby
from pathlib import Path
from typing import Any

from eaglejax.errors import EaglejaxError, error_context
from eaglejax.utils.keys import RepeatedKeyError, normalise_key, parse_json, with_known_keys
from eaglejax.utils.tables import TABLE_SUFFIXES, Line, is_header, table_rows

_CHUNK_SIZE = 1 << 16  # characters: a whole JSON array may be on one line

_UNDECODED = re.compile("[\ud800-\udfff]")
_ARRAY_START = re.compile(r'\s*\[\s*($|\{\s*("|$))')


def stream_records(
    path: Path, keys: Collection[str], typed: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record of a file as `("PATH, line N", record)`.

    The file's suffix gives the format, or else its first line does. A string or a line of text
    becomes `{"prompt": text}`. `keys` are the keys that the caller knows: a record may have each
    in any spelling, but only once. In a table, the `typed` ones hold numbers or other JSON.
    """
    suffix = path.suffix.lower()
    chunks = dropwhile(lambda chunk: not chunk[1].strip(), _chunks(path))
    if (first := next(chunks, None)) is None:
        return
    everything, start = chain([first], chunks), first[1]
    values: Iterator[tuple[int, Any]]
    if suffix in TABLE_SUFFIXES or ("json" not in suffix and is_header(start)):
        values = table_rows(_whole_lines(everything), path, keys, typed)
    elif suffix == ".json" or _ARRAY_START.match(start):
        values = _json_items(everything, path)
    elif suffix in (".jsonl", ".ndjson") or _starts_a_record(start, keys):
        values = _json_lines(everything, path)
    else:
        values = _filled_lines(everything)
    for line, value in values:
        source = f"{path}, line {line}"
        if not isinstance(value, str | dict):
            raise EaglejaxError(f"{source}: each line must be a JSON object or string")
        named = {"prompt": value} if isinstance(value, str) else value
        with error_context(source):
            record = with_known_keys(named, keys)
        yield source, record


def read_text(path: Path) -> str:
    """Read a file in UTF-8, or in UTF-16 with a byte-order mark. Line ends become newlines."""
    return "".join(text for _, text in _chunks(path))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an `EaglejaxError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise EaglejaxError(f"cannot read {path}: {error.strerror}") from error


def _chunks(path: Path) -> Iterator[Line]:
    """Decode a file into numbered lines. A long line comes as several chunks with one number."""
    with reading(path), path.open("rb") as file:
        # Windows PowerShell and Excel write UTF-16. Bad UTF-8 is escaped, to name its line below.
        is_utf16 = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding, errors = ("utf-16", "replace") if is_utf16 else ("utf-8-sig", "surrogateescape")
        text = io.TextIOWrapper(file, encoding, errors)
        line = 1
        while chunk := text.readline(_CHUNK_SIZE):
            if _UNDECODED.search(chunk):
                raise EaglejaxError(f"{path}, line {line}: not UTF-8; save the file as UTF-8")
            if "\0" in chunk:
                raise EaglejaxError(f"{path} is not a text file; save it as UTF-8")
            yield line, chunk.removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z
            line += chunk.endswith("\n")


def _starts_a_record(text: str, keys: Collection[str]) -> bool:
    names = map(normalise_key, re.findall(r'"([\w -]+)"\s*:', text))
    return text.lstrip().startswith("{") and not set(map(normalise_key, keys)).isdisjoint(names)


def _whole_lines(chunks: Iterable[Line]) -> Iterator[Line]:
    """Join chunks into lines, dropping the byte-order marks that concatenated files bring."""
    for line, parts in groupby(chunks, lambda chunk: chunk[0]):
        yield line, "".join(text for _, text in parts).removeprefix("\ufeff")


def _filled_lines(chunks: Iterable[Line]) -> Iterator[Line]:
    return ((line, text.strip()) for line, text in _whole_lines(chunks) if text.strip())


def _json_lines(chunks: Iterable[Line], path: Path) -> Iterator[tuple[int, Any]]:
    for line, text in _filled_lines(chunks):
        try:
            yield line, parse_json(text)
        except RepeatedKeyError as error:
            raise EaglejaxError(f"{path}, line {line}: {error}") from error
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise EaglejaxError(
                f"{path}, line {line}: each line must be one JSON record ({problem})"
            ) from error


def _json_items(chunks: Iterable[Line], path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the items of a JSON array, or of a run of JSON values, each with its first line.

    This uses `ijson` because `json` can neither stream an array nor say where an item starts.
    """
    import ijson

    in_array = False
    open_keys: list[set[str]] = []  # the keys so far of each open object or array
    for line, event, value in _json_events(chunks, path):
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


def _json_events(chunks: Iterable[Line], path: Path) -> Iterator[tuple[int, str, Any]]:
    import ijson

    events, line = ijson.sendable_list(), 1
    parser = ijson.basic_parse_coro(events, multiple_values=True, use_float=True)
    try:
        for line, text in chunks:
            if text:  # ijson takes empty input for the end of the file
                parser.send(text.encode())
            yield from ((line, event, value) for event, value in events)
            events.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        problem = str(error).splitlines()[0]
        raise EaglejaxError(f"{path}, line {line}: not valid JSON ({problem})") from error
    yield from ((line, event, value) for event, value in events)
