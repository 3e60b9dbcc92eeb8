"""Readers for CSV and Excel files, which find the delimiter and the header and keep each cell's text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

lazy from openpyxl import load_workbook
lazy from openpyxl.utils import range_boundaries
lazy from openpyxl.utils.escape import unescape

from halluscope.data.example import MAX_CHARACTERS
from halluscope.data.io.cells import is_blank
from halluscope.data.io.records import ReadOptions, Record
from halluscope.data.io.schema import SCORE_FILE_COLUMNS, Columns
from halluscope.errors import InputError

_MAX_HEADER_ROW = 100
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_LINE_BREAK = re.compile(r"\r\n?")
# Text that a spreadsheet would evaluate. Leading apostrophes are included, so that escaping is reversible.
_FORMULA = re.compile(r"'*+(?![+-]?\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")

type Cells = Sequence[Any]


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
    reader = create_csv_reader(
        chain(head, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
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
        titles = [
            title for title, ((known_count, _), _) in headers.items() if known_count > 1 or options.split
        ]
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


def _to_records(
    rows: Iterator[Cells | str], header_index: int, source: str, columns: Columns
) -> Iterator[Record]:
    """Yield the records of the rows below the header. A `str` row is the error of an unreadable one."""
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
            error = (
                f"it has {len(values)} cells, but the header names {len(names)}. Name every column, "
                "and put quotes around text that contains the delimiter."
            )
        yield Record(where, cells, error)


def _strip_trailing_blanks(row: Cells) -> list[Any]:
    cells = list(row)
    while cells and is_blank(cells[-1]):
        cells.pop()
    return cells


def _normalize_line_breaks(text: str) -> str:
    return _LINE_BREAK.sub("\n", text)


def _read_csv_rows(reader: Any) -> Iterator[Cells | str]:
    while True:
        first_line = reader.line_num + 1
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = reader.line_num
            lines = f"line {first_line}" if first_line == last_line else f"lines {first_line} to {last_line}"
            yield (
                f"the quotes on {lines} are unbalanced ({error}). Put quotes around the whole cell "
                'and double the ones inside it ("").'
            )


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
