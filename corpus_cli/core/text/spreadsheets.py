"""CSV and TSV as spreadsheets save them. Records are numbered from the first row under the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, TextIO

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import CHUNK
from corpus_cli.core.text import advice
from corpus_cli.core.text.detect import suffix_of
from corpus_cli.core.text.records import EVERY_FIELD, NOT_UTF8, Bad, Fields, Records, Request, Text, WrongField, batched

DELIMITERS = ",;\t|"
NO_DELIMITER = "\ud800"  # Decoding never gives it, so a table of one column keeps its commas.
SAMPLE_LINES = 1000
MAX_TITLE_ROWS = 5  # Of a title that is as wide as the table.
Row = list[str]


class _Layout(NamedTuple):
    dialect: dict[str, Any]
    header: Row
    title_rows: int  # Above the header, not counting empty ones.


class _Lines:
    """Physical lines, for the csv module. It stops a row that grows past the limit, as an unclosed quote does."""

    def __init__(self, text: TextIO, request: Request) -> None:
        self._text, self._request = text, request
        self.size = 0  # Of the open row, in characters.
        self.place = "line 1"

    def __iter__(self) -> Iterator[str]:
        limit = self._request.settings.max_record_size
        while line := self._text.readline(limit + 1):
            self.size += len(line)
            self._request.check_size(self.size, self.place, "close the quote if one is left open, or ")
            yield line


def _width(row: Row) -> int:
    """The cells up to the last that is filled."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _column(header: Row, field: str) -> list[int]:
    """The columns with this name; failing that, those that have it in another letter case."""
    names = [name.strip() for name in header]
    exact = [index for index, name in enumerate(names) if name == field]
    return exact or [index for index, name in enumerate(names) if name.casefold() == field.casefold()]


def _header_index(rows: list[Row], field: str) -> int:
    """The header is the first row as wide as most are, or a row near it that names the field.

    The search ends there, so that a cell of data which happens to read "text" does not pass for a header.
    """
    widths = list(map(_width, rows))
    usual = Counter(reversed([width for width in widths if width])).most_common(1)[0][0]
    full = next(i for i, width in enumerate(widths) if width >= usual)
    stop = full + 1
    if not any(_column(row, field) and width >= usual for row, width in zip(rows[:stop], widths)):
        below = range(full + 1, min(len(rows), full + 1 + MAX_TITLE_ROWS))
        after_gap = next((i for i in below if widths[i] and not widths[i - 1]), full)
        stop = 1 + (max(below, default=full) if usual == 1 else after_gap)
    named = [i for i in range(stop) if _column(rows[i], field)]
    return max(named, key=lambda i: min(widths[i], usual), default=full)


def _quotes_join_rows(sample: list[str]) -> bool:
    """Whether each line of a TSV is a whole row, and stray quotes would make one cell of several."""
    lines = [line for line in sample if line.strip("\r\n")]
    tabs = {line.count("\t") for line in lines}
    return len(tabs) == 1 and 0 not in tabs and sum(1 for _ in csv.reader(lines, delimiter="\t")) < len(lines)


def _try(sample: list[str], delimiter: str, field: str) -> tuple[tuple[bool, float, int], _Layout]:
    """The layout that this delimiter gives, and how well it fits."""
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    if delimiter == "\t":  # Many programs write TSV with no quoting at all.
        try:
            list(csv.reader(sample, **dialect))
        except csv.Error as error:
            dialect |= {} if "end of data" in str(error) else {"quoting": csv.QUOTE_NONE}
        dialect |= {"quoting": csv.QUOTE_NONE} if _quotes_join_rows(sample) else {}
    rows = list(csv.reader(sample, delimiter=delimiter, quoting=dialect.get("quoting", csv.QUOTE_MINIMAL)))
    if not any(map(_width, rows)):
        return (False, 1, 0), _Layout(dialect, [], 0)
    index = _header_index(rows, field)
    header, body = rows[index], [row for row in rows[index + 1 :] if _width(row)]
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        dialect["skipinitialspace"] = True  # Typed by hand, with a space after each comma.
    agreement = sum(len(row) == len(header) for row in body) / max(1, len(body))
    score = bool(_column(header, field)), agreement if len(header) > 1 else -1, len(header)
    return score, _Layout(dialect, header, sum(map(bool, map(_width, rows[:index]))))


def _layout(sample: list[str], delimiters: str, field: str) -> _Layout:
    """Of the delimiters that find the field in a header, the one that gives most rows the header's width."""
    layout = max((_try(sample, delimiter, field) for delimiter in delimiters), key=lambda tried: tried[0])[1]
    if len(layout.header) == 1:
        quoting = _try(sample, delimiters[0], field)[1].dialect
        return layout._replace(dialect=quoting | {"delimiter": NO_DELIMITER})
    return layout


def _names(header: Row, column: int, field: str) -> list[str]:
    """A name of its own for each column."""
    names: dict[str, None] = {}
    for index, cell in enumerate(header):
        name = field if index == column else _mended(cell).strip() or f"column {index + 1}"
        while name in names or (name == field and index != column):
            name += f" {index + 1}"
        names[name] = None
    return list(names)


def _mended(cell: str) -> str:
    return cell if cell.isascii() else cell.encode(errors="surrogateescape").decode(errors="replace")


def _text(cell: str) -> Text:
    with suppress(UnicodeEncodeError):
        if cell.isascii() or cell.encode():
            return cell
    return NOT_UTF8


def _rows(lines: Iterable[str], watch: _Lines, dialect: dict, offset: int, request: Request) -> Iterator[Row]:
    reader = csv.reader(lines, **dialect)
    try:
        for row in reader:
            if _width(row):
                yield row
            watch.size, watch.place = 0, f"line {offset + reader.line_num + 1}"
    except csv.Error as error:  # The rows after it cannot be told apart, so it is not one bad record.
        if "end of data" in str(error):
            raise request.truncated(f"a quoted cell that opens in the row at {watch.place}") from None
        fix = "put a cell that holds a quote between quotes, and double each quote inside it"
        fix += """ (Spark does with option("escape", '"'))"""
        raise CorpusError("a quote is out of place", fix, file=request.name, place=watch.place) from None


def _records(text: TextIO, request: Request) -> Iterator[tuple[Text, Fields]]:
    field, watch = request.settings.text_field, _Lines(text, request)
    lines, sample, size = iter(watch), [], 0
    for line in lines:
        sample.append(line)
        size, watch.size = size + len(line), 0
        if size > CHUNK or len(sample) > SAMPLE_LINES:
            break
    if declared := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', sample[0], re.IGNORECASE) if sample else None:
        del sample[0]
    usual = "\t" + DELIMITERS.replace("\t", "") if suffix_of(request.name) == "tsv" else DELIMITERS
    dialect, header, title_rows = _layout(sample, declared[1] if declared else usual, field)
    rows = _rows(chain(sample, lines), watch, dialect, bool(declared), request)
    if field == EVERY_FIELD:  # An evaluation set may have no header, so every row is an item.
        yield from ((_text("\n".join(row)), {}) for row in rows)
        return
    if not header:
        if any(rows):
            raise CorpusError("it has no header near its start", "put one in its first row", file=request.name)
        return
    columns = _column(header, field)
    rows = islice(rows, title_rows + 1, None)
    if len(columns) > 1:
        raise CorpusError(f"it has several columns named {field!r}", "give each its own name", file=request.name)
    if not columns:
        names = [_mended(name).strip() for name in header]
        missing = request.no_field(names)
        wordy = [{n: cell for n, cell in zip(names, row) if re.search(r"[^\W\d]", cell)} for row in islice(rows, 20)]
        error = WrongField(f"{missing.reason} ({missing.advice})", advice.choose([]), file=request.name)
        raise error.among(advice.candidates(wordy))
    [column], named = columns, _width(header)
    names = _names(header, column, field)
    for row in rows:
        if row == header and len(header) > 1:  # Where tables were joined.
            continue
        if _width(row) > len(header):
            yield Bad("more cells than the header", f"at {watch.place}; quote a cell that holds the delimiter"), {}
        elif len(row) <= column:
            yield Bad("fewer cells than the header", f"at {watch.place}; quote a cell that holds a line break"), {}
        elif (cell := _text(row[column])) is NOT_UTF8:
            yield Bad(NOT_UTF8.reason, f"at {watch.place}; save the table as CSV UTF-8"), {}
        else:
            yield cell, dict(zip(names, map(_mended, row[: max(named, _width(row))]))) if request.whole else {}


def read_table(stream: BinaryIO, request: Request) -> Iterator[Records]:
    csv.field_size_limit(2**31 - 1)  # The module's one limit, for all its readers. `_Lines` applies ours.
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    try:
        yield from batched(_records(text, request), request)
    finally:
        if not stream.closed:
            text.detach()  # Or it would close the stream.
