"""Selection of a file's reader by its suffix, and the readers for JSON and Parquet."""

import bz2
import csv
import gzip
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile

lazy from pyarrow.parquet import ParquetFile

from halluscope.data.io.records import ReadOptions, Record, read_items, read_mapping, to_record
from halluscope.data.io.sheets import read_csv, read_excel
from halluscope.errors import InputError

MAX_FILE_BYTES = 2 * 10**9  # Of a file that is held in memory, after decompression.
_HEAD_LINES = 10  # Searched for the first character that is not whitespace.
_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_CORRUPTION_ERRORS = (EOFError, BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, csv.Error)


def read_file(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of a file. With `options.streaming`, row-wise formats have no size limit."""
    is_compressed = path.suffix.lower() in _OPENERS
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    if suffix not in _TEXT_READERS and (is_compressed or suffix not in _BINARY_READERS):
        raise InputError(
            f"{path.name} has an unsupported suffix. Save it as one of "
            f"{', '.join([*_TEXT_READERS, *_BINARY_READERS])}. "
            f"A text file may be compressed as {', '.join(_OPENERS)}."
        )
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


def is_file_name(name: str) -> bool:
    """Return whether `name` has the suffix of a supported file."""
    return Path(name).suffix.lower() in {*_TEXT_READERS, *_BINARY_READERS, *_OPENERS}


def _create_encoding_error(source: str, encoding: str | None) -> InputError:
    return InputError(
        f"{source} is not {encoding or 'UTF-8'} text. Name its encoding with --encoding "
        "(in Python, encoding=), such as cp1252 or utf-16, or save it as UTF-8."
    )


def _read_lines(file: TextIO, source: str, options: ReadOptions) -> Iterator[str]:
    lines = chain(filter(None, [file.readline().removeprefix("\ufeff")]), file)
    return lines if options.streaming else _limit_size(lines, source)


def _check_size(size: int, source: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{source} is over the limit of {MAX_FILE_BYTES / 1e9:g} GB. "
            "Use a sample of it. Only scoring reads larger files, as CSV, JSON Lines or Parquet."
        )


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


_TEXT_READERS = dict.fromkeys([".csv", ".tsv", ".txt"], read_csv) | dict.fromkeys(
    [".json", ".jsonl", ".ndjson"], _read_json
)
_BINARY_READERS = {".xlsx": read_excel, ".xlsm": read_excel, ".parquet": _read_parquet}
