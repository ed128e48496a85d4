"""Split a JSONL, JSON, CSV or TSV file into records, each with its place in the file."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from bs4.dammit import UnicodeDammit

from autov_cli.data.fields import KNOWN, QUESTION, field_name, has_question, named
from autov_cli.errors import InputError

MAX_LINE = 64_000_000  # characters; a line may hold a base64 image
MAX_DOCUMENT = 1_200_000_000  # for a JSON document, which is held in memory whole

_SAMPLE = 16 * 2**20  # bytes that settle the encoding
_HEAD = 30  # lines that settle the format and hold a table's header
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff")
_WRAPPERS = ("questions", "data", "rows", "items", "examples", "samples", "logs", "annotations")
_GAP = re.compile(r"[\s,]*")
# Decimals stay as typed, and the NaN that pandas writes is an empty cell.
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)


class Record(NamedTuple):
    """One row, with its field names in the form of `field_name`."""

    place: str  # such as "line 3"
    fields: dict[str, Any]
    problem: str | None = None
    raw: str = ""  # the text of a row that has a problem


def source_name(source: str) -> str:
    """What messages call a questions file."""
    return "standard input" if source == "-" else source


def read_records(source: str, notices: list[str]) -> Iterator[Record]:
    """Stream the rows of a file, or of standard input for "-"."""
    name, suffix = source_name(source), Path(source).suffix.lower()
    try:
        if suffix == ".json" and Path(source).stat().st_size > MAX_DOCUMENT:
            raise _too_large(name)
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as file:
            limit = MAX_DOCUMENT if suffix == ".json" else MAX_LINE
            yield from _parse(_lines(_text(file, name, notices), name, limit), name, suffix)
    except OSError as error:
        raise InputError(
            f"Cannot read questions from {name} ({error.strerror}); check the path."
        ) from error
    except MemoryError:
        raise InputError(f"{name} does not fit in the free memory; save it as JSONL.") from None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _text(file: IO[bytes], name: str, notices: list[str]) -> IO[str]:
    start = file.read(_SAMPLE)
    if start.startswith(_NOT_TEXT):
        raise InputError(f"{name} is not a text file; save the questions as CSV or JSONL.")
    # A sample must not end in the middle of a character.
    sample = start if len(start) < _SAMPLE else start.rstrip(bytes(range(128, 256)))
    encoding = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding
    if encoding and not encoding.startswith("utf"):
        notices.append(f"{name} was read as {encoding}; save it as UTF-8 if letters look wrong.")
    stream = io.BufferedReader(_Rewound(start, file), 2**16)
    # Undecodable bytes become surrogates, which fail the row that holds them.
    return io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")


def _lines(text: IO[str], name: str, limit: int) -> Iterator[str]:
    number = 1
    try:
        while line := text.readline(limit + 1):
            if len(line) > limit and not line.endswith("\n"):
                raise InputError(
                    f"{name}, line {number}: past the limit of {limit:,} characters; put each "
                    "row on its own line and large images in files."
                )
            yield line.removeprefix("\ufeff")  # on any line, as files get joined with cat
            number += 1
    except UnicodeError:
        raise InputError(f"{name}, line {number} or later: not text; save it as UTF-8.") from None


def _parse(lines: Iterator[str], name: str, suffix: str) -> Iterator[Record]:
    first = 1
    for line in lines:
        if line.strip():
            break
        first += 1
    else:
        return
    head = [line, *islice(lines, _HEAD - 1)]
    opening = next(filter(str.strip, _without_remarks(head)), line).strip()
    if "\0" in opening:
        raise InputError(f"{name}, line {first}: not text; save the questions as UTF-8.")
    objects = any(text.startswith("{") and text.endswith("}") for text in map(str.strip, head))
    # A first line that is merely broken must not make one document of the lines after it.
    spread = opening.endswith(("[", "{")) or opening.startswith("[{") or not objects
    document = opening.startswith(("[", "{")) and spread
    if not opening.startswith(("{", "[")) or suffix in (".csv", ".tsv"):
        if header := _find_header(head):
            at, delimiter = header
            yield from _table(chain(head[at:], lines), first + at, delimiter, name)
            return
        if not (document or objects):
            raise InputError(
                f"{name}, line {first}: no question column in {opening[:80]!r}; add a header "
                "row that names the columns 'image' and 'question'."
            )
    lines = _without_remarks(chain(head, lines))
    if document:
        yield from _document(_join(lines, name), first, name)
    else:
        yield from _json_lines(lines, first, name)


def _without_remarks(lines: Iterable[str]) -> Iterator[str]:
    """Blank the comments and Markdown fences that JSON gets pasted with."""
    return ("\n" if line.startswith(("#", "//", "```")) else line for line in lines)


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} is past the limit of {MAX_DOCUMENT / 1e9:g} GB for JSON; save it as JSONL."
    )


def _join(lines: Iterable[str], name: str) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_DOCUMENT:
            raise _too_large(name)
    return text.getvalue()


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); fix it."
    return "JSON that is nested too deeply or has too long a number; simplify it."


def _json_lines(lines: Iterable[str], first: int, name: str) -> Iterator[Record]:
    for number, line in enumerate(lines, first):
        text = line.rstrip().removesuffix(",")
        if not text:
            continue
        try:
            value = _JSON.decode(text)
        except (ValueError, RecursionError) as error:
            yield Record(f"line {number}", {}, _json_problem(error), text)
        else:
            yield from _unwrap(value, f"line {number}", name)


def _document(text: str, first: int, name: str) -> Iterator[Record]:
    """Walk an array, or a run of objects, one value at a time to know each one's line."""
    at, counted, line, item, inside = 0, 0, first, 0, False
    while gap := _GAP.match(text, at):
        at = gap.end()
        line += text.count("\n", counted, at)
        counted = at
        if at == len(text):
            break
        if text[at] == ("]" if inside else "["):
            at, inside = at + 1, not inside
            continue
        try:
            value, at = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            line = first - 1 + error.lineno if isinstance(error, json.JSONDecodeError) else line
            raise InputError(f"{name}, line {line}: {_json_problem(error)}") from None
        item += 1
        if inside:
            yield _record(value, f"line {line} (item {item})")
        else:
            yield from _unwrap(value, f"line {line}", name)
    if inside:
        raise InputError(f"{name}, line {line}: the JSON list is cut short; copy the file again.")


def _record(value: object, place: str, shared: dict[str, Any] | None = None) -> Record:
    if isinstance(value, str):
        value = {"question": value}
    if not isinstance(value, dict):
        problem = 'not a JSON object; write {"image": ..., "question": ...}.'
        return Record(place, {}, problem, json.dumps(value))
    return Record(place, {**shared, **named(value)} if shared else named(value))


def _unwrap(value: object, place: str, name: str) -> Iterator[Record]:
    """A row itself, or the rows in {"questions": [...]} or {id: row, ...}."""
    record = _record(value, place)
    if not isinstance(value, dict) or not value or has_question(record.fields):
        yield record
        return
    lists = [key for key in _WRAPPERS if isinstance(record.fields.get(key), list)]
    if len(lists) > 1 and lists[0] != "questions":
        raise InputError(
            f"{name}, {place}: rows could be in '{lists[0]}' or '{lists[1]}'; "
            "call their list 'questions'."
        )
    if lists:
        shared = {k: v for k, v in record.fields.items() if k in ("image", "datasubtype", "metric")}
        for item, row in enumerate(record.fields[lists[0]], 1):
            yield _record(row, f"{place} (item {item} of '{lists[0]}')", shared)
    elif all(isinstance(row, dict) and has_question(named(row)) for row in value.values()):
        for key, row in value.items():
            yield _record(row, f"{place} (item {key[:80]!r})", {"id": key})
    else:
        yield record


def _find_header(head: list[str]) -> tuple[int, str] | None:
    """The line and delimiter that give the most known columns; titles may come before it."""
    best, found = 0, None
    for at, line in enumerate(head):
        for delimiter in "\t,;|":  # tab wins a tie, so a lone column may hold commas
            cells = line[:10_000].split(delimiter)
            names = {field_name(cell.strip().strip('"')) for cell in cells if len(cell) < 100}
            if not names.isdisjoint(QUESTION) and len(names & KNOWN) > best:
                best, found = len(names & KNOWN), (at, delimiter)
    return found


def _cells(
    lines: Iterable[str], number: int, delimiter: str, name: str
) -> Iterator[tuple[int, list[str]]]:
    taken: list[str] = []  # the lines of the current row

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(take(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "expected after" not in str(error):
                raise InputError(
                    f"{name}, line {number}: a quoted cell is not closed; end it with a quote, "
                    "and double the quotes inside it."
                ) from None
            cells = _loose_cells(taken[0], delimiter)
        yield number, [cell.strip() for cell in cells]
        number += len(taken)
        taken.clear()


def _loose_cells(line: str, delimiter: str) -> list[str]:
    """Split a typed line where quotes that do not wrap a whole cell are part of its text."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *(?:"((?:[^"]|"")*+)" *|([^{mark}]*)){mark}')
    pairs = cell.findall(line.rstrip("\n") + delimiter)
    return [quoted.replace('""', '"') or plain for quoted, plain in pairs]


def _table(lines: Iterable[str], first: int, delimiter: str, name: str) -> Iterator[Record]:
    rows = _cells(lines, first, delimiter, name)
    _, header = next(rows)
    names = [field_name(cell) for cell in header]
    for column in sorted(KNOWN.intersection(names)):
        if names.count(column) > 1:
            raise InputError(
                f"{name}, line {first}: two columns are called "
                f"{header[names.index(column)]!r}; rename one."
            )
    while names and not names[-1]:
        names.pop()
    for number, cells in rows:
        if not any(cells) or cells == header:
            continue
        fields = dict(zip(names, cells, strict=False))
        if any(cells[len(names) :]):
            problem = f"more cells than the header; put quotes round text with {delimiter!r} in it."
            yield Record(f"line {number}", fields, problem, delimiter.join(cells))
        else:
            yield Record(f"line {number}", fields)
