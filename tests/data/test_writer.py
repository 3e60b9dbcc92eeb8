import csv
import json
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from halluscope.data import Example, RowWriter, load_examples, read_rows
from halluscope.errors import InputError

ROWS = [
    {"question": 'Say "é",\r\nplease', "answer": "=1+1"},
    {"question": "q", "answer": ""},
    {"question": "q", "answer": "007", "tags": ["a"], "day": date(2024, 1, 2)},
    {"question": "q", "answer": "\ud800"},
]
formats = pytest.mark.parametrize("name", ["out.jsonl", "out.json", "out.csv", "out.tsv"])


def write_scores(source, path, identity="first"):
    """Resume and complete `path`, and return the number of resumed rows and of errors among them."""
    rows = read_rows(source)
    with RowWriter(path) as writer:
        resumed = list(writer.resume((row for row, _ in rows), identity, ["score", "error"]))
        for row, example in rows:
            is_valid = isinstance(example, Example)
            writer.write(
                [row | {"score": 0.5 if is_valid else None, "error": None if is_valid else str(example)}]
            )
    return len(resumed), sum(bool(row["error"]) for row in resumed)


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_printed_rows_are_strict_json(capsys):
    with RowWriter(None) as writer:
        assert list(writer.resume(iter(ROWS), "identity", [])) == []
        writer.write([{"risk": np.float32(0.5), "flagged": np.True_, "sae": float("nan")}])
    assert capsys.readouterr().out == '{"risk": 0.5, "flagged": true, "sae": null}\n'


def test_rows_are_on_disk_before_the_writer_closes(tmp_path):
    with RowWriter(tmp_path / "new/out.jsonl") as writer:
        writer.write([ROWS[0], ROWS[3]])
        assert list(map(json.loads, writer.path.read_bytes().splitlines())) == [ROWS[0], ROWS[3]]


def test_no_cell_or_header_becomes_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1"]
    with RowWriter(tmp_path / "out.csv") as writer:
        writer.write([{"=name": value} for value in [*formulas, "-5", -0.25, "a=b"]])
    assert [row["'=name"] for row in read_table(writer.path)] == [f"'{v}" for v in formulas] + [
        "-5",
        "-0.25",
        "a=b",
    ]


def test_a_column_that_appears_late_is_kept(tmp_path):
    write_scores(ROWS, tmp_path / "out.csv")
    rows = read_table(tmp_path / "out.csv")
    assert [row["tags"] for row in rows] == ["", "", '["a"]', ""]
    assert rows[0]["question"] == ROWS[0]["question"]
    assert [path.name for path in tmp_path.iterdir() if path.suffix not in (".lock", ".identity")] == [
        "out.csv"
    ]


@formats
def test_a_run_killed_at_any_byte_resumes_to_the_same_file(tmp_path, name):
    rows = [dict.fromkeys(["tags", "day"]) | row for row in ROWS]
    path = tmp_path / name
    write_scores(rows, path)
    expected = path.read_bytes()
    for size in range(len(expected)):
        path.write_bytes(expected[:size])
        write_scores(rows, path)
        assert path.read_bytes() == expected, size
    assert write_scores(rows, path) == (4, 2)
    assert path.read_bytes() == expected


@formats
@pytest.mark.parametrize(
    "other",
    [
        ROWS[::-1],
        ROWS[:2],
        [row | {"context": "new"} for row in ROWS],
        [ROWS[0] | {"answer": "2"}, *ROWS[1:]],
    ],
)
def test_results_for_other_input_are_refused_and_kept(tmp_path, name, other):
    for first, second in [(ROWS, other), (other, ROWS)][: 1 + (len(other) == len(ROWS))]:
        path = tmp_path / name
        path.unlink(missing_ok=True)
        write_scores(first, path)
        before = path.read_bytes()
        with pytest.raises(InputError, match="is not a result for row"):
            write_scores(second, path)
        assert path.read_bytes() == before


@formats
@pytest.mark.parametrize(
    "content",
    [b"notes", b"my\nnotes\n", b"\xff\n", b'{"question": "q"}\n', b"question,answer\n", b"risk,owner\n"],
)
def test_an_unrelated_file_is_never_modified(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="Cannot continue"):
        write_scores(ROWS, tmp_path / name)
    with pytest.raises(InputError, match="not empty"), RowWriter(tmp_path / name) as writer:
        writer.write(ROWS)
    assert (tmp_path / name).read_bytes() == content


def test_a_note_added_after_the_results_is_not_truncated(tmp_path):
    path = tmp_path / "out.jsonl"
    write_scores(ROWS, path)
    path.write_bytes(before := path.read_bytes() + b"my note")
    with pytest.raises(InputError, match="Cannot continue"):
        write_scores([*ROWS, ROWS[0]], path)
    assert path.read_bytes() == before


@formats
def test_a_file_with_another_identity_is_refused_and_unchanged(tmp_path, name):
    path = tmp_path / name
    write_scores(ROWS[:2], path)
    before = path.read_bytes()
    with pytest.raises(InputError, match="another detector"):
        write_scores(ROWS, path, identity="second")
    assert path.read_bytes() == before
    assert write_scores(ROWS, path) == (2, 1)


def test_a_stale_identity_record_does_not_apply_to_a_new_file_of_the_same_name(tmp_path):
    path = tmp_path / "out.jsonl"
    write_scores(ROWS[:1], path)
    for ending in ("\n", ""):
        path.write_text(
            content := json.dumps(ROWS[0] | {"score": 0.7, "error": None}, ensure_ascii=False) + ending
        )
        with pytest.raises(InputError, match="Cannot continue"):
            write_scores(ROWS, path)
        assert path.read_text() == content


def test_a_second_writer_is_refused_even_through_a_link(tmp_path):
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "out.jsonl")
    with RowWriter(tmp_path / "out.jsonl"), pytest.raises(InputError, match="another process"):
        write_scores(ROWS, tmp_path / "link.jsonl")
    assert write_scores(ROWS, tmp_path / "link.jsonl") == (0, 0)


def test_a_json_file_is_a_valid_array_after_every_write(tmp_path):
    with RowWriter(tmp_path / "out.json") as writer:
        for count in (1, 2):
            writer.write(ROWS[:2])
            assert json.loads(writer.path.read_text()) == ROWS[:2] * count


@formats
def test_a_scored_file_reads_back_as_the_same_answers(tmp_path, name):
    answers = ["- Paris", "'- Paris'", "''=1", "'quoted'", "'-5", "-5", "@home", "\tindented", "a\r\nb", " b"]
    scores = {"risk": 0.5, "flagged": False, "familiar": True}
    with RowWriter(tmp_path / name) as writer:
        writer.write(
            {"question": "=q", "answer": answer, "context": ["p", "r"]} | scores for answer in answers
        )
    examples = load_examples(tmp_path / name)
    assert [(e.question, e.answer, e.context) for e in examples] == [("=q", a, "p\n\nr") for a in answers]


def test_an_apostrophe_in_a_users_own_csv_is_text(tmp_path):
    (tmp_path / "own.csv").write_text("question,answer\nq,'- Paris'\n")
    assert load_examples(tmp_path / "own.csv")[0].answer == "'- Paris'"


def test_an_output_that_cannot_be_written_is_reported_before_any_work(tmp_path):
    with pytest.raises(InputError, match="Cannot write"), RowWriter(tmp_path):
        pass
    with pytest.raises(InputError, match="Use .jsonl, .json, .csv or .tsv"):
        RowWriter(tmp_path / "out.xlsx")


def test_a_full_disk_is_reported_with_its_cause(tmp_path, monkeypatch):
    def raise_disk_full(*args, **options):
        raise OSError(28, "No space left on device")

    with RowWriter(tmp_path / "out.jsonl") as writer, pytest.raises(InputError, match="No space left"):
        monkeypatch.setattr(Path, "open", raise_disk_full)
        writer.write(ROWS)
