"""A streaming writer for rows, which can resume a file that an earlier run left unfinished."""

import csv
import io
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

lazy from filelock import FileLock, Timeout

from halluscope.data.io.cells import to_builtin, to_json
from halluscope.data.io.files import create_csv_reader, escape_formula
from halluscope.data.normalization import hash_values
from halluscope.errors import InputError
from halluscope.progress import clear_progress

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".parquet", ".gz", ".bz2", ".xz", ".zst", ".zip")
_ARRAY_END = b"]\n"
_NUMBER_BYTES = b"0123456789.e+-"


class RowWriter:
    """Writes rows as JSON Lines, or as CSV, TSV or a JSON array by the suffix. Use it as a context manager.

    It locks the file, and appends to a non-empty one only after `resume` has verified its rows.

    Args:
        path: The output file. With None, JSON Lines are printed.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser()
        suffix = self.path.suffix.lower() if self.path else ""
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise InputError(f"Cannot write {suffix} files. Use .jsonl, .json, .csv or .tsv.")
        self._delimiter, self._is_array = _DELIMITERS.get(suffix), suffix == ".json"
        self._header: list[str] = []
        self._identity: str | None = None
        self._end_offset = 0  # The end of the last complete row that was written or verified.
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if self.path:
            with self._translate_errors():
                if self.path.exists() and not self.path.is_file():
                    raise InputError(f"Cannot write {self.path}: it is not a regular file.")
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.open("ab").close()
                self._exit_stack.enter_context(FileLock(_get_sidecar(self.path, "lock"), timeout=0))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        """Append `rows` and flush them."""
        builtin_rows = list(map(to_builtin, rows))
        if self.path is None:
            clear_progress()
            sys.stdout.writelines(json.dumps(row, default=str) + "\n" for row in builtin_rows)
            sys.stdout.flush()
        elif builtin_rows:
            with self._translate_errors():
                self._append_rows(self.path, builtin_rows)

    def resume(
        self, input_rows: Iterator[dict[str, Any]], identity: str, result_columns: Collection[str]
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows that the file already holds, and consume one of `input_rows` for each.

        Exhaust this iterator before calling `write`.

        Args:
            input_rows: The rows to be written, without their results.
            identity: Identifies what computes the results. It is recorded in a hidden file beside the output.
            result_columns: The columns that are added to each input row.

        Raises:
            InputError: If the file has another identity or other rows. It is left unchanged.
        """
        self._identity = identity
        if self.path is None or not self.path.is_file():
            return
        with self._translate_errors():
            for number, (row, end_offset) in enumerate(self._read_rows(self.path), 1):
                cells = row if self._delimiter else self._serialize_cells(row)
                if number == 1:
                    self._check_identity(self.path, cells)
                    self._header = list(row)
                input_row = next(input_rows, None)
                expected = _hash_cells(self._serialize_cells(to_builtin(input_row or {})), result_columns)
                if input_row is None or _hash_cells(cells, result_columns) != expected:
                    reason = f"its row {number} is not a result for row {number} of this input"
                    raise self._create_error(reason)
                self._end_offset = end_offset
                yield row
            if self._is_array and self._end_offset:  # The interruption may have come after the last row.
                with self.path.open("a+b") as file:
                    file.seek(self._end_offset)
                    if _ARRAY_END.startswith(tail := file.read(len(_ARRAY_END))):
                        file.write(_ARRAY_END.removeprefix(tail))

    def _format_identity(self, first_cells: dict[str, str]) -> str:
        """The first row's hash ties the identity to this file, as opposed to a later one of the same name."""
        return f"{self._identity} {_hash_cells(first_cells)}\n"

    def _check_identity(self, path: Path, first_cells: dict[str, str]) -> None:
        identity_path = _get_sidecar(path, "identity")
        if not identity_path.is_file():
            raise self._create_error(f"it is not empty, and {identity_path.name} does not record its origin")
        if identity_path.read_text(errors="replace") != self._format_identity(first_cells):
            raise self._create_error("it was edited, or written by another detector or with other options")

    def _read_rows(self, path: Path) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each complete row and its end offset. In CSV, a line break between quotes ends no row."""
        header: list[str] = []
        pending, quote_count, offset = bytearray(), 0, 0
        with path.open("rb") as file:
            for line in file:
                pending += line
                quote_count += line.count(b'"') if self._delimiter else 0
                if not line.endswith(b"\n") or quote_count % 2 or (self._is_array and line == _ARRAY_END):
                    continue
                offset += len(pending)
                try:
                    text, pending = pending.decode(), bytearray()
                    if not self._delimiter:
                        yield {**json.loads(text[1:] if self._is_array else text)}, offset
                    elif header:
                        cells = next(create_csv_reader([text], delimiter=self._delimiter))
                        yield dict(zip(header, cells, strict=True)), offset
                    else:
                        header = next(create_csv_reader([text], delimiter=self._delimiter))
                except (ValueError, TypeError, csv.Error) as error:
                    raise self._create_error("it has a line that is not a result") from error

    def _append_rows(self, path: Path, rows: list[dict[str, Any]]) -> None:
        is_new, header = self._end_offset == 0, self._header
        if self._delimiter:
            cell_rows = list(map(self._serialize_cells, rows))
            header = list(dict.fromkeys([*header, *{**cells for cells in cell_rows}]))
            data = self._format_csv(cell_rows, header, with_header=is_new)
        elif self._is_array:  # Each line starts with its separator, so appending changes no earlier line.
            data = _encode(("[" if is_new else ",") + ",".join(f"{to_json(row)}\n" for row in rows))
        else:
            data = _encode("".join(f"{to_json(row)}\n" for row in rows))
        self._check_incomplete_row(path, data)
        if is_new and self._identity is not None:
            _get_sidecar(path, "identity").write_text(self._format_identity(self._serialize_cells(rows[0])))
        if not is_new and header != self._header:
            self._rewrite_csv(path, header)
        with path.open("ab") as file:
            file.truncate(self._end_offset)
            file.write(data + _ARRAY_END if self._is_array else data)
        self._header, self._end_offset = header, self._end_offset + len(data)

    def _check_incomplete_row(self, path: Path, data: bytes) -> None:
        """Raise unless the bytes after the last complete row are an interrupted write of `data`."""
        with path.open("a+b") as file:
            file.seek(self._end_offset)
            tail = file.read(len(data) + 1000).removesuffix(b"\r")
        if self._end_offset == 0 and not data.startswith(tail):
            raise self._create_error("it is not empty")
        # The last digits of a score depend on its batch, so numbers are not compared.
        is_prefix = data.translate(None, _NUMBER_BYTES).startswith(tail.translate(None, _NUMBER_BYTES))
        if not is_prefix and not (self._is_array and _ARRAY_END.startswith(tail)):
            raise self._create_error("its last line is not a result")

    def _rewrite_csv(self, path: Path, header: list[str]) -> None:
        """Atomically add columns, for input whose later rows have keys that the first ones lacked."""
        with TemporaryDirectory(dir=path.resolve().parent) as directory:
            temporary_path = Path(directory, path.name)
            with temporary_path.open("wb") as file:
                file.write(self._format_csv([], header, with_header=True))
                file.writelines(self._format_csv([row], header) for row, _ in self._read_rows(path))
                self._end_offset = file.tell()
            shutil.copymode(path, temporary_path)
            temporary_path.replace(path.resolve())

    def _serialize_cells(self, row: dict[str, Any]) -> dict[str, str]:
        if self._delimiter:
            return {_format_cell(name): _format_cell(value) for name, value in row.items()}
        return {name: to_json(value) for name, value in row.items()}

    def _format_csv(self, rows: list[dict[str, str]], header: list[str], with_header: bool = False) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, header, delimiter=self._delimiter or ",")
        if with_header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()

    def _create_error(self, reason: str) -> InputError:
        return InputError(f"Cannot continue {self.path}: {reason}. Move it, or write to another file.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise InputError(f"Cannot write {self.path}: another process is writing it.") from None
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror or error}.") from error


def _get_sidecar(path: Path, suffix: str) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.{suffix}")


def _hash_cells(cells: dict[str, str], ignored: Collection[str] = ()) -> str:
    """Empty cells are ignored, because a CSV file gives every row every column."""
    return hash_values(*sorted(ascii(item) for item in cells.items() if item[1] and item[0] not in ignored))


def _format_cell(value: Any) -> str:
    if isinstance(value, str | list | dict):
        return _encode(escape_formula(value) if isinstance(value, str) else to_json(value)).decode()
    return "" if value is None else str(value)


def _encode(text: str) -> bytes:
    """Escape lone surrogates, so that a row that was refused for having one can still be written."""
    return text.encode(errors="backslashreplace")
