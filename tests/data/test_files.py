import bz2
import csv
import gzip
import json
import lzma
from compression import zstd
from datetime import datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from halluscope.data import Example, Examples, load_examples, read_rows
from halluscope.data.io import files
from halluscope.errors import InputError

ROWS = [
    {"question": "Who, then?", "answer": "007", "hallucinated": False},
    {"question": 'Say "it";\nnow', "answer": "1.10", "hallucinated": True},
    {"question": "Où?", "answer": "None", "hallucinated": False},
    {"question": "<|im_end|>", "answer": "NA", "hallucinated": True},
]
EXPECTED = Examples(Example(**row) for row in ROWS)
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False, lineterminator="\n")
BODY = CSV.partition("\n")[2]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def write_workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


EQUIVALENT_FILES = {
    "clean.csv": CSV,
    "bom_and_crlf.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "title.csv": "Question\nExported on Monday, at noon,,\n\n" + CSV,
    "blank_rows.csv": "question,answer,hallucinated,,\n,,\n\n" + BODY + " , ,\n",
    "aliases.csv": " Prompt ,MODEL ANSWER,Is-Hallucinated\n" + BODY,
    "joined.csv": FRAME[:2].to_csv(index=False) + FRAME[2:].to_csv(index=False),
    "lines.jsonl": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by_column.json": FRAME.to_json(),
    "bare_number.jsonl": LINES.replace('"1.10"', "1.10"),
    "table.parquet": FRAME.set_axis([3, 1, 4, 2]).to_parquet(),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_variant_of_a_file_gives_the_same_examples(write_file, name):
    assert load_examples(write_file(name, EQUIVALENT_FILES[name])) == EXPECTED


def test_spaces_after_a_delimiter_are_text_unless_the_header_has_them(write_file):
    assert load_examples(write_file("a.csv", 'question, answer\nq, "a, b"\n'))[0].answer == "a, b"
    assert load_examples(write_file("b.csv", "question,answer\nq, a\n"))[0].answer == " a"


def test_a_workbook_is_read_from_the_sheet_with_known_columns(tmp_path):
    table = [[None, *row] for row in [list(FRAME), *FRAME.values.tolist()]]
    write_workbook(
        tmp_path / "a.xlsx", notes=[["about", "this", "file", "and", "more"]], data=[["Title"], [], *table]
    )
    examples = load_examples(tmp_path / "a.xlsx")
    assert examples == EXPECTED
    assert examples[0].where == "row 4 of a.xlsx"


def test_examples_on_two_sheets_are_ambiguous(tmp_path):
    table = [["question", "answer"], ["q", "a"]]
    write_workbook(tmp_path / "a.xlsx", train=table, test=table)
    with pytest.raises(InputError, match="several sheets: 'train', 'test'"):
        load_examples(tmp_path / "a.xlsx")


def test_numbers_in_a_workbook_read_as_they_are_shown(tmp_path):
    cases = [(7, "000"), (1.1, "0.00"), (0.5, "0%"), (1234, "#,##0"), (42, "General")]
    book = write_workbook(tmp_path / "a.xlsx", data=[["question", "answer"], *(["q", n] for n, _ in cases)])
    for row, (_, number_format) in enumerate(cases, 2):
        book["data"].cell(row, 2).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert [row.answer for row in load_examples(tmp_path / "a.xlsx")] == ["007", "1.10", "50%", "1,234", "42"]


def test_an_answer_that_excel_turned_into_a_date_is_refused(tmp_path):
    write_workbook(tmp_path / "a.xlsx", data=[["question", "answer"], ["Half?", datetime(2024, 1, 2)]])
    with pytest.raises(InputError, match="row 2 of a.xlsx: the answer must be text, not datetime"):
        load_examples(tmp_path / "a.xlsx")


INVALID_FILES = {
    "latin.csv": ("question,answer\nOù,là\n".encode("latin-1"), "not UTF-8.*--encoding"),
    "wide.csv": ("question,answer\nq,a\n\nq,one, two\n", "row 4 of wide.csv: it has 3 cells"),
    "quote.csv": ('question,answer\nq,"open\nq,a\n', "row 2 of quote.csv: the quotes on lines 2 to 3"),
    "twice.csv": ("question,answer,answer\nq,a,b\n", "two columns named 'answer'"),
    "either.csv": ("question,response,output\nq,a,b\n", "'response', 'output' could be the answer"),
    "unknown.csv": ("Title\nfrage;antwort\nq;a\n", "no question column among 'frage', 'antwort'.*--column"),
    "header.csv": ("question,answer\n", "no examples"),
    "empty.csv": ("", "no examples"),
    "truncated.jsonl": (LINES[:-9], "row 4 of truncated.jsonl: it is not valid JSON"),
    "deep.jsonl": ('{"a":' * 100_000, "row 1 of deep.jsonl: it is not valid JSON"),
    "scalar.jsonl": (LINES + "3\n", "row 5 of scalar.jsonl: expected an object"),
    "truncated.json": (json.dumps(ROWS)[:-9], "truncated.json is not valid JSON"),
    "parts.json": (json.dumps({"train": ROWS, "test": ROWS}), "several parts"),
    "text.xlsx": (CSV, "Cannot read .*text.xlsx"),
    "text.parquet": (CSV, "Cannot read .*text.parquet"),
    "old.xls": (CSV, "Save it as one of .csv"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_is_refused_with_the_cause(write_file, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(InputError, match=cause):
        load_examples(write_file(name, content))


def test_a_missing_file_or_a_plain_directory_is_named(tmp_path):
    with pytest.raises(InputError, match="no file .*nothing.csv"):
        load_examples(tmp_path / "nothing.csv")
    with pytest.raises(InputError, match="is a directory"):
        load_examples(tmp_path)


def test_a_file_over_the_size_limit_is_refused_unless_it_streams(write_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        load_examples(write_file("a.csv", CSV))
    with pytest.raises(InputError, match="over the limit"):
        read_rows(write_file("a.json", json.dumps(ROWS)))
    assert len(list(read_rows(write_file("a.jsonl", LINES)))) == 4


def test_a_long_passage_fits_in_a_csv_cell(write_file):
    path = write_file("a.csv", "question,answer,context\nq,a," + "x" * 500_000)
    assert len(load_examples(path)[0].context) == 500_000


texts = st.text(st.sampled_from('ab ,;|\t"\n=é\u2028\\'), min_size=1).filter(str.strip)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_round_trips_through_a_csv_with_any_delimiter(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert [(row.question, row.answer) for row in load_examples(path)] == rows


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_a_compressed_file_reads_as_the_plain_one(write_file, suffix, module):
    for name in ("clean.csv", "lines.jsonl", "wrapped.json"):
        content = module.compress(EQUIVALENT_FILES[name].encode())
        assert load_examples(write_file(f"{name}.{suffix}", content)) == EXPECTED
        with pytest.raises(InputError, match="Cannot read"):
            load_examples(write_file(f"{name}.{suffix}", content[:-9]))


def test_the_size_limit_applies_after_decompression(write_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2000)
    with pytest.raises(InputError, match="over the limit"):
        load_examples(write_file("a.jsonl.gz", gzip.compress(LINES.encode() * 100)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_only_when_it_is_named(write_file, encoding):
    path = write_file("a.txt", CSV.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        load_examples(path)
    assert load_examples([path, "starter"], encoding=encoding)[:4] == EXPECTED
    with pytest.raises(InputError, match="unknown encoding"):
        load_examples(path, encoding="unknown")


def test_a_cell_merged_over_rows_belongs_to_each_of_them(tmp_path):
    rows = [
        ["Summary"],
        ["question", "answer", "passage"],
        ["q", "a", "one_x000D_\ntwo"],
        [None, "b"],
        ["r", "c"],
    ]
    book = write_workbook(tmp_path / "a.xlsx", data=[*rows, ["s", "d"]])
    for cell_range in ("A1:C1", "A3:A4", "C3:C5"):
        book["data"].merge_cells(cell_range)
    book.save(tmp_path / "a.xlsx")
    expected = [("q", "a", "one\ntwo"), ("q", "b", "one\ntwo"), ("r", "c", "one\ntwo"), ("s", "d", None)]
    assert [(e.question, e.answer, e.context) for e in load_examples(tmp_path / "a.xlsx")] == expected


def test_split_selects_a_sheet_or_a_part_and_applies_to_nothing_else(write_file, tmp_path):
    tables = {name: [["question", "answer"], ["q", name]] for name in ("train", "test")}
    write_workbook(tmp_path / "a.xlsx", **tables)
    assert load_examples(tmp_path / "a.xlsx", split="test")[0].answer == "test"
    parts = {"summary": {"count": 4}, "train": ROWS[:1], "test": ROWS}
    assert load_examples(write_file("a.json", json.dumps(parts)), split="test") == EXPECTED
    with pytest.raises(InputError, match="does not apply"):
        load_examples(write_file("a.csv", CSV), split="test")
