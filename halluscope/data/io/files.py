"""Readers for CSV, Excel, JSON and Parquet files, which find the header and keep each cell's text."""

import bz2
import csv
import gzip
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from contextlib import closing
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO
from xml.etree.ElementTree import iterparse
from zipfile import BadZipFile

lazy from openpyxl import load_workbook
lazy from openpyxl.utils import range_boundaries
lazy from openpyxl.utils.escape import unescape
lazy from pyarrow.parquet import ParquetFile

from halluscope.data.example import MAX_CHARACTERS
from halluscope.data.io.cells import is_blank
from halluscope.data.io.records import ReadOptions, Record, read_items, read_mapping, to_record
from halluscope.data.io.schema import SCORE_FILE_COLUMNS, Columns
from halluscope.errors import InputError

MAX_FILE_BYTES = 2 * 10**9  # Of a file that is held in memory, after decompression.
_HEAD_LINES = 10  # Searched for the first character that is not whitespace.
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_CORRUPTION_ERRORS = (EOFError, BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, csv.Error)
_MAX_HEADER_ROW = 100
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_normalize_line_breaks = partial(re.compile(r"\r\n?").sub, "\n")
# Text that a spreadsheet would evaluate. Leading apostrophes are included, so that escaping is reversible.
_FORMULA = re.compile(r"'*+(?![+-]?\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")

type Cells = Sequence[Any]
type Rows = Iterator[Cells | str]  # A `str` is the error of an unreadable row.


def read_file(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a file. With `options.streaming`, row-wise formats have no size limit."""
    is_compressed = path.suffix.lower() in _OPENERS
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    if suffix not in _TEXT_READERS and (is_compressed or suffix not in _BINARY_READERS):
        suffixes = ", ".join([*_TEXT_READERS, *_BINARY_READERS])
        hint = f"A text file may be compressed as {', '.join(_OPENERS)}."
        raise InputError(f"{path.name} has an unsupported suffix. Save it as one of {suffixes}. {hint}")
    try:
        if not options.streaming or _BINARY_READERS.get(suffix) is read_excel:
            _check_size(path.stat().st_size, path.name)
        if suffix in _BINARY_READERS:
            yield from _BINARY_READERS[suffix](path, options)
            return
        open_file = _OPENERS.get(path.suffix.lower(), open)
        with open_file(path, "rt", encoding=options.encoding or "utf-8", newline="") as file:
            yield from _TEXT_READERS[suffix](_read_lines(file, path.name, options), path.name, options)
    except UnicodeError as error:
        raise _create_encoding_error(path.name, options.encoding) from error
    except (OSError, ValueError, LookupError, SyntaxError, RecursionError, *_CORRUPTION_ERRORS) as error:
        raise InputError(f"Cannot read {path} as a {suffix} file: {error}") from error


def read_standard_input(options: ReadOptions) -> Iterator[Record]:
    """Yield the records of standard input: JSON if it starts with a bracket, and otherwise CSV."""
    source = "the standard input"
    try:
        sys.stdin.reconfigure(encoding=options.encoding or "utf-8", newline="")  # type: ignore[union-attr]
        lines = _read_lines(sys.stdin, source, options)
        head = list(islice(lines, _HEAD_LINES))
        read_records = _read_json if "".join(head).lstrip().startswith(("{", "[")) else read_csv
        yield from read_records(chain(head, lines), source, options)
    except (UnicodeError, LookupError) as error:
        raise _create_encoding_error(source, options.encoding) from error


def read_text(path: Path, encoding: str | None) -> str:
    """Return the content of a text file."""
    try:
        return path.read_text(encoding or "utf-8-sig")
    except (UnicodeError, LookupError) as error:
        raise _create_encoding_error(path.name, encoding) from error


def read_documents(directory: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text of each .txt and .md file under `directory`, in the order of their paths."""
    if not (paths := sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".txt", ".md"))):
        raise InputError(f"{directory} is not a directory with .txt or .md files.")
    return (read_text(path, encoding) for path in paths)


def _create_encoding_error(source: str, encoding: str | None) -> InputError:
    hint = "Name its encoding with --encoding (in Python, encoding=), such as cp1252 or utf-16"
    return InputError(f"{source} is not {encoding or 'UTF-8'} text. {hint}, or save it as UTF-8.")


def _read_lines(file: TextIO, source: str, options: ReadOptions) -> Iterator[str]:
    lines = chain(filter(None, [file.readline().removeprefix("\ufeff")]), file)
    return lines if options.streaming else _limit_size(lines, source)


def _check_size(size: int, source: str) -> None:
    if size > MAX_FILE_BYTES:
        hint = "Use a sample of it. Only scoring reads larger files, as CSV, JSON Lines or Parquet."
        raise InputError(f"{source} is over the limit of {MAX_FILE_BYTES / 1e9:g} GB. {hint}")


def _limit_size(lines: Iterator[str], source: str) -> Iterator[str]:
    size = 0
    for line in lines:
        _check_size(size := size + len(line), source)
        yield line


class _VerbatimFloat(float):
    """A JSON number that keeps its source text, so that the answer 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_decode_json = json.JSONDecoder(parse_float=_VerbatimFloat, strict=False).decode


def _read_json(lines: Iterator[str], source: str, options: ReadOptions) -> Iterator[Record]:
    """Either suffix is used for either layout: HaluEval's .json files, for example, are JSON Lines."""
    head = list(islice(lines, _HEAD_LINES))
    lines = chain(head, lines)
    start = "".join(head).lstrip()
    is_document = start.startswith("[") or start.partition("\n")[0].strip() == "{"
    if not is_document and ".json" not in Path(source.lower()).suffixes[-2:]:
        return _read_json_lines(lines, source)
    all_lines = list(_limit_size(lines, source))
    try:
        content = _decode_json("".join(all_lines).rstrip() or "[]")
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{source} is not valid JSON: {error}.") from error
        return _read_json_lines(iter(all_lines), source)
    if isinstance(content, dict):
        return read_mapping(content, source, options)
    return read_items(content if isinstance(content, list) else [content], source)


def _read_json_lines(lines: Iterator[str], source: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"row {number} of {source}"
        try:
            yield to_record(_decode_json(line), where)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Record(where, {}, f"it is not valid JSON ({cause}). JSON Lines has one object per line.")


def _read_parquet(path: Path, options: ReadOptions) -> Iterator[Record]:
    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        batches = file.iter_batches(batch_size=256, columns=names)
        yield from read_items((*batch.to_pylist() for batch in batches), path.name)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape_formula(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def create_csv_reader(lines: Iterable[str], **dialect: Any) -> Any:
    """Return a `csv.reader` whose field size limit exceeds `MAX_CHARACTERS`."""
    csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_CHARACTERS))
    return csv.reader(lines, **dialect)


def read_csv(lines: Iterator[str], source: str, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a delimited file. Its delimiter is the one that gives the best header."""
    if not (head := list(islice(lines, _MAX_HEADER_ROW))):
        return
    delimiters = "\t,;|" if ".tsv" in source.lower() else ",;\t|"
    tables = {delimiter: list(create_csv_reader(head, delimiter=delimiter)) for delimiter in delimiters}
    headers = {delimiter: _find_header(table, options.columns) for delimiter, table in tables.items()}
    delimiter = max(headers, key=lambda delimiter: headers[delimiter][0])
    header_index = headers[delimiter][1]
    header = tables[delimiter][header_index]
    # Spaces after a delimiter belong to the text, unless the header has them too.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
    lines = chain(head, lines)
    reader = create_csv_reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    decode = _unescape_formula if SCORE_FILE_COLUMNS.issubset(header) else _normalize_line_breaks
    rows = (row if isinstance(row, str) else list(map(decode, row)) for row in _read_csv_rows(reader))
    yield from _to_records(rows, header_index, source, options.columns)


def read_excel(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of the sheet that `options.split` names, or of the only one with known columns."""
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        headers = {
            sheet.title: _find_header(list(islice(_read_sheet(sheet), _MAX_HEADER_ROW)), options.columns)
            for sheet in workbook.worksheets
        }
        titles = [title for title, ((known, _), _) in headers.items() if known > 1 or options.split]
        titles = titles or [max(headers, key=lambda title: headers[title][0])]
        title = options.select_split(titles, path.name, "sheets")
        rows = _fill_merged_cells(_read_sheet(workbook[title]), workbook[title])
        yield from _to_records(rows, headers[title][1], path.name, options.columns)


def _find_header(rows: Sequence[Cells], columns: Columns) -> tuple[tuple[int, int], int]:
    """Return the score and index of the first row with the most known columns, or of the modal width."""
    name_rows = ([str(cell) for cell in row if not is_blank(cell)] for row in rows)
    scores = [(columns.score_header(names), len(names)) for names in name_rows]
    widths = [width for _, width in scores if width] or [0]
    modal_width = max(widths, key=lambda width: (widths.count(width), width))
    # A title such as "Summary" is one known name on a row that is narrower than the table.
    scores = [(0, width) if width == 1 < modal_width else (count, width) for count, width in scores]
    best_count = max((count for count, _ in scores), default=0)
    if best_count:
        return (best_count, modal_width), [count for count, _ in scores].index(best_count)
    return (0, modal_width), scores.index((0, modal_width)) if modal_width else 0


def _to_records(rows: Rows, header_index: int, source: str, columns: Columns) -> Iterator[Record]:
    """Yield the records of the rows below the header."""
    header = next(islice(rows, header_index, None), [])
    if isinstance(header, str):
        raise InputError(f"row {header_index + 1} of {source}: {header}")
    header = _strip_trailing_blanks(header)
    names = columns.deduplicate_header(header, source)
    unnamed = [name for name, cell in zip(names, header, strict=True) if is_blank(cell)]
    for number, row in enumerate(rows, header_index + 2):
        where = f"row {number} of {source}"
        if isinstance(row, str):
            yield Record(where, {}, row)
            continue
        values = _strip_trailing_blanks(row)
        if not values or values == header:  # Concatenated files repeat their header.
            continue
        cells = dict(zip_longest(names, row[: len(names)], fillvalue=""))
        for name in unnamed:
            if is_blank(cells[name]):
                del cells[name]
        error = None
        if len(values) > len(names):
            hint = "Name every column, and put quotes around text that contains the delimiter."
            error = f"it has {len(values)} cells, but the header names {len(names)}. {hint}"
        yield Record(where, cells, error)


def _strip_trailing_blanks(row: Cells) -> list[Any]:
    cells = list(row)
    while cells and is_blank(cells[-1]):
        cells.pop()
    return cells


def _read_csv_rows(reader: Any) -> Rows:
    while True:
        first_line = reader.line_num + 1
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = reader.line_num
            lines = f"line {first_line}" if first_line == last_line else f"lines {first_line} to {last_line}"
            hint = 'Put quotes around the whole cell and double the ones inside it ("").'
            yield f"the quotes on {lines} are unbalanced ({error}). {hint}"


def _read_sheet(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    return ([_format_cell(cell) for cell in row] for row in sheet.iter_rows())


def _fill_merged_cells(rows: Iterator[list[Any]], sheet: Any) -> Iterator[Cells]:
    """Repeat the value of a cell that is merged over several rows in each of them."""
    last_rows: dict[int, dict[int, int]] = {}  # First row -> column index -> last row.
    with sheet._get_source() as xml:  # A read-only worksheet does not expose its merged ranges.
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                last_rows.setdefault(first_row, {})[column - 1] = last_row
            element.clear()
    active: dict[int, int] = {}
    previous: dict[int, Any] = {}
    for number, row in enumerate(rows, 1):
        active = {index: last_row for index, last_row in active.items() if number <= last_row}
        cells = dict(enumerate(row))
        is_empty = all(map(is_blank, row))  # A row that only makes merged cells taller is no record.
        previous = cells | {index: previous.get(index, "") for index in active}
        active |= last_rows.get(number, {})
        yield [] if is_empty else [previous.get(index, "") for index in range(max(previous) + 1)]


def _format_cell(cell: Any) -> Any:
    """Return a cell's value. A number formatted as 007, 1.10 or 50% gives that text."""
    if isinstance(cell.value, str):
        return _normalize_line_breaks(unescape(cell.value))
    match = type(cell.value) in (int, float) and _NUMBER_FORMAT.fullmatch(cell.number_format)
    if not match:
        return "" if cell.value is None else cell.value
    thousands, digits, decimals, percent = match.groups("")
    width = len(digits) + len(decimals) + bool(decimals) + len(percent)
    return format(cell.value, f"0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}")


_TEXT_READERS = dict.fromkeys([".csv", ".tsv", ".txt"], read_csv)
_TEXT_READERS |= dict.fromkeys([".json", ".jsonl", ".ndjson"], _read_json)
_BINARY_READERS = {".xlsx": read_excel, ".xlsm": read_excel, ".parquet": _read_parquet}
FILE_SUFFIXES = {*_TEXT_READERS, *_BINARY_READERS, *_OPENERS}
