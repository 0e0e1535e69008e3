"""Read CSV and TSV files of prompts, as spreadsheets and people save them.

`csv` parses the rows. This module finds the header and delimiter, and converts typed cells.
"""

import ast
import csv
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice, tee
from pathlib import Path
from typing import Any

from eaglejax.errors import EaglejaxError, error_context
from eaglejax.utils.keys import RepeatedKeyError, canonical_keys, parse_json

log = logging.getLogger(__name__)

Line = tuple[int, str]  # a line's number and its text

TABLE_SUFFIXES = (".csv", ".tsv")
PROMPT = "prompt"
STOP = "stop"
HEADER_LINES = 20  # titles and notes may come before the header

_FENCE = "```"  # around a table that was pasted from a chat
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # which no text file holds
_NAME = re.compile(r"[\w#.:()/-]*( [\w#.:()/-]+)?")


def table_rows(
    lines: Iterable[Line], path: Path, keys: Collection[str], typed: Collection[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row as its first line's number and a dict of its non-empty cells.

    `lines` keep their line ends. A column that is among `keys` takes that spelling, and the cells
    of `typed` columns are parsed as JSON.
    """
    csv.field_size_limit(2**31 - 1)  # a prompt may be a book
    lines = iter(lines)
    above, found, delimiter = _find_header(lines, path)
    titles = [(line, text) for line, text in above if _is_title(text, delimiter)]
    following = list(islice(lines, 1))
    if titles and not _is_header_below(above, found, following, delimiter):
        log.warning("%s has no header: line %d is read as a prompt", path, found[0])
        rows = _rows(chain(above, [found], following, lines), delimiter, path)
        header = columns = [PROMPT]
    else:
        if titles:
            log.warning("%s: the title above the header on line %d is skipped", path, found[0])
        rows = _rows(chain([found], following, lines), delimiter, path)
        line, header = next(rows)
        columns = _columns(header, keys, f"{path}, line {line}")
        if len(header) == 1 and path.suffix.lower() not in TABLE_SUFFIXES:
            log.warning("%s: line %d is read as a table's header, and not as a prompt", path, line)
    is_fenced = any(text.startswith(_FENCE) for _, text in above)
    for line, cells in rows:
        # Concatenated files repeat their header. In a single column, that could be a prompt.
        if (cells == header and len(header) > 1) or (is_fenced and cells == [_FENCE]):
            continue
        with error_context(f"{path}, line {line}"):
            row = _row(cells, columns, typed)
        yield line, row


def is_header(line: str) -> bool:
    """Whether a line looks like a table's header: short names, one of which is "prompt"."""
    if (delimiter := _delimiter(line)) is None:
        return False
    return all(_NAME.fullmatch(cell) for cell in _cells(line, delimiter))


def _find_header(lines: Iterator[Line], path: Path) -> tuple[list[Line], Line, str]:
    """Find the first line with a prompt column. Return the lines above, it, and its delimiter."""
    above: list[Line] = []
    for line, text in islice(lines, HEADER_LINES):
        if delimiter := _delimiter(text):
            # Below a row of the same width, this is a data row that happens to say "prompt".
            own = _width(text, delimiter)
            if own > 1 and own in (_width(other, delimiter) for _, other in above):
                break
            return above, (line, text), delimiter
        above.append((line, text))
    raise EaglejaxError(
        f"{path} is a table with no {PROMPT!r} column: give its prompts that heading, "
        "or name the file .txt if each line is one prompt"
    )


def _is_header_below(above: list[Line], found: Line, following: list[Line], delimiter: str) -> bool:
    """Whether `found` is a header below a title, and not just one prompt in a list.

    With one column, only the layout can tell: the title must be `#` comments, or one block of
    lines and then an empty row.
    """
    are_comments = all(text.startswith("#") for _, text in above if _is_title(text, delimiter))
    if _width(found[1], delimiter) > 1 or are_comments:
        return True
    is_filled = [_width(text, delimiter) > 0 for _, text in (*above, found, *following)]
    blocks = sum(filled for filled, _ in groupby(is_filled))
    return blocks == 2 and is_filled[-3:] == [False, True, True]


def _is_title(text: str, delimiter: str) -> bool:
    """Whether a line above the header is a title. Excel's `sep=;` and a code fence are not."""
    return _width(text, delimiter) > 0 and not text.startswith(("sep=", _FENCE))


def _delimiter(line: str) -> str | None:
    """Find the delimiter that gives a line a prompt column. A single column's commas are text."""
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        if PROMPT in map(str.lower, _cells(line, delimiter)):
            return delimiter
    return None


def _width(line: str, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in line.split(delimiter)]


def _columns(header: list[str], keys: Collection[str], source: str) -> list[str]:
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header, 1)]
    columns = [canonical_keys([name], keys)[0] for name in names]
    if twice := next((name for name in columns if columns.count(name) > 1), None):
        raise EaglejaxError(f"{source}: two columns are named {twice!r}: rename one")
    return columns


def _rows(lines: Iterator[Line], delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty row's line number and cells, without trailing empty cells."""
    first, text = next(lines)
    texts, written = tee(chain([text], (text for _, text in lines)))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            following = first + reader.line_num
            row = "".join(islice(written, following - line))
            if "".join(cells).strip():
                cells = [_unpadded(cell, row) for cell in cells]
                while not cells[-1]:
                    cells.pop()
                yield line, cells
            line = following
    except csv.Error as error:
        raise EaglejaxError(
            f"{path}, line {line}: a cell that begins with a double quote must end with one, "
            "and have those inside it doubled"
        ) from error


def _unpadded(cell: str, row: str) -> str:
    """Strip a cell unless it was quoted in the raw `row`. `csv` does not say which cells were."""
    doubled = cell.replace('"', '""')
    return cell if cell == cell.strip() or f'"{doubled}"' in row else cell.strip()


def _row(cells: list[str], columns: list[str], typed: Collection[str]) -> dict[str, Any]:
    if len(cells) > len(columns):
        raise EaglejaxError(
            "more cells than the header names; "
            "put a prompt that holds the delimiter in double quotes"
        )
    row: dict[str, Any] = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
    if PROMPT not in row:
        raise EaglejaxError("the row has no prompt")
    for name in row.keys() & typed:
        row[name] = _text_or_texts(row[name]) if name == STOP else _value(row[name].strip())
    return row


def _text_or_texts(cell: str) -> Any:
    """Parse a list of strings as JSON or pandas writes it. Anything else, like `[1]`, is text."""
    if not re.fullmatch(r"""\[\s*(["'].*)?\]""", cell, re.DOTALL):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def _value(cell: str) -> Any:
    """Parse a boolean, number or other JSON. Anything else stays text, for the caller to refuse."""
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if re.fullmatch(r"[1-9]\d{0,2}\.000", cell):  # one, or a thousand?
        return cell
    number = re.sub(r"^([-+]?\d+),(\d\d?)$", r"\1.\2", cell)  # 0,7 is a decimal; 1,000 is unclear
    if re.fullmatch(r"[-+]?\d{1,30}", number):
        return int(number)
    try:
        return float(number) if re.fullmatch(r"[-+]?\d*\.\d+", number) else parse_json(cell)
    except RepeatedKeyError:
        raise
    except (ValueError, RecursionError):
        return cell
