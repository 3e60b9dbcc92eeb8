import copy
import csv
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import synthetic

import halluscope as hs
from halluscope.cli.commands import main
from halluscope.data import RowWriter

TEST = synthetic.examples(10, seed=1)
COMMAND = [sys.executable, "-m", "halluscope"]


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Runs the command line in this process, and returns its status, stdout and stderr."""

    def run_cli(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["halluscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run_cli


@pytest.fixture
def data(tmp_path):
    TEST.to_pandas().to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_fit_prints_the_table_and_writes_the_detector_its_metrics_and_a_report(
    run_cli, save_tiny_model, tmp_path
):
    synthetic.examples(30).to_pandas().to_csv(tmp_path / "train.csv")
    fit = ["fit", tmp_path / "train.csv", "--model", save_tiny_model("llama"), "--out", tmp_path / "d"]
    status, out, _ = run_cli(*fit)
    assert status == 0 and "best baseline" in out and "tfidf" in out and "Red flags" in out
    saved = json.loads((tmp_path / "d/metrics.json").read_text())
    assert saved["questions"] == 6 and (tmp_path / "d-report.html").stat().st_size
    shared = b"".join(path.read_bytes() for path in (tmp_path / "d").rglob("*") if path.is_file())
    private = [str(tmp_path), *(example.answer for example in synthetic.examples(30))]
    assert not [text for text in private if text.encode() in shared]
    reevaluated = json.loads(run_cli("evaluate", tmp_path / "d", tmp_path / "train.csv", "--json")[1])
    assert reevaluated["left_out"] == 96 and reevaluated["metrics"]["risk"] == pytest.approx(
        saved["metrics"]["risk"]
    )

    assert run_cli(*fit)[0] == 2
    assert (
        run_cli(*fit, "--overwrite", "--test-size", 0, "--probes", "centroid", "--template", "plain")[0] == 0
    )
    assert (
        list(hs.Detector.load(tmp_path / "d").probes) == ["centroid"]
        and not (tmp_path / "d/metrics.json").exists()
    )


@pytest.mark.parametrize(
    ("passage_count", "has_questions", "rule"),
    [(1, True, "1 frequent passage"), (4, True, "by question, passage and group"), (0, False, "by question")],
)
def test_fit_accepts_few_passages_or_no_questions_and_names_the_split_rule(
    run_cli, model, tmp_path, passage_count, has_questions, rule
):
    frame = synthetic.examples(28).to_pandas()
    question_ids = frame.question.factorize()[0]
    if passage_count:
        frame["context"] = [f"Passage {index % passage_count}." for index in question_ids]
    if not has_questions:
        frame["statement"] = frame.pop("question") + " " + frame.pop("answer")
    frame.to_csv(tmp_path / "in.csv", index=False)
    status, _, err = run_cli("fit", tmp_path / "in.csv", "--model", model.name, "--out", tmp_path / "d")
    assert status == 0, err
    metrics = json.loads((tmp_path / "d/metrics.json").read_text())
    assert rule in metrics["split_rule"] and metrics["left_out"] == 0 and not metrics["on_training"]


def test_a_new_process_gives_the_same_scores_and_only_results_reach_stdout(detector, saved, data):
    process = subprocess.run([*COMMAND, "score", saved, data], capture_output=True, text=True, check=True)
    rows, expected = pd.DataFrame(parse_json_lines(process.stdout)), detector.score_many(TEST)
    assert list(rows) == ["question", "answer", "hallucinated", "parity", *expected]
    pd.testing.assert_frame_equal(rows[list(expected)], expected, atol=1e-4)
    assert "warn" not in process.stderr.lower()


def test_a_row_that_cannot_be_scored_is_returned_with_its_error(run_cli, saved, tmp_path):
    rows = [{"question": "a", "answer": answer, "risk": "mine"} for answer in ("=1+1", "", "é" * 600, "b")]
    (tmp_path / "in.jsonl").write_text("\n".join([*map(json.dumps, rows), "{broken"]))
    status, out, err = run_cli("score", saved, tmp_path / "in.jsonl")
    actual = parse_json_lines(out)
    assert status == 1 and "3 of 5 rows" in err and actual[0]["risk_original"] == "mine"
    assert [row["risk"] is None for row in actual] == ["error" in row for row in actual] == [0, 1, 1, 0, 1]
    assert (
        "empty" in actual[1]["error"] and "row 3" in actual[2]["error"] and "too long" in actual[2]["error"]
    )
    for _ in range(2):
        assert run_cli("score", saved, tmp_path / "in.jsonl", "--out", tmp_path / "out.csv")[0] == 1
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        assert [row["answer"][:5] for row in csv.DictReader(file)] == ["'=1+1", "", "ééééé", "b", ""]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_score_resumes_its_own_file_and_no_other_detectors(
    run_cli, saved, span_detector, data, tmp_path, name
):
    out, read = (
        tmp_path / name,
        pd.read_csv if name.endswith("csv") else lambda path: pd.read_json(path, lines=True),
    )
    run_cli("score", saved, data, "--out", out)
    expected = read(out)
    out.write_bytes(out.read_bytes()[: out.stat().st_size // 2])
    span_detector.save(tmp_path / "other")
    status, _, err = run_cli("score", tmp_path / "other", data, "--out", out)
    assert status == 2 and "another detector" in err
    status, _, err = run_cli("score", saved, data, "--out", out)
    assert status == 0 and "Resumed after" in err
    pd.testing.assert_frame_equal(read(out), expected, atol=1e-4)


def test_score_refuses_to_resume_with_another_threshold_or_mapping(run_cli, detector, saved, data, tmp_path):
    out = tmp_path / "out.jsonl"
    run_cli("score", saved, data, "--out", out)
    out.write_bytes(before := out.read_bytes()[:-20])
    stricter = copy.copy(detector)
    stricter.false_alarm_rate = 0.3
    stricter.save(tmp_path / "other")
    for arguments in ([tmp_path / "other", data], [saved, data, "--column", "context=parity"]):
        status, _, err = run_cli("score", *arguments, "--out", out)
        assert status == 2 and "another detector or with other options" in err
        assert out.read_bytes() == before


@pytest.mark.parametrize("name", ["scored.jsonl", "scored.csv"])
def test_rescoring_drops_the_old_detectors_columns_and_keeps_the_users(
    run_cli, detector, saved, tmp_path, name
):
    own = {"question": "Who?", "answer": "- Ida", "risk_original": "high", "weight": 0.5}
    old_scores = {"risk": 0.25, "flagged": False, "custom": 1e-05, "window": -0.5, "familiar": True}
    with RowWriter(tmp_path / name) as writer:
        writer.write([own | old_scores | {"note": "mine"}])
    (row,) = parse_json_lines(run_cli("score", saved, tmp_path / name)[1])
    expected = detector.score_many([own])
    assert list(row) == [*own, "note", *expected]
    assert row["answer"] == "- Ida" and row["risk"] == pytest.approx(expected.risk[0], abs=1e-4)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_rescoring_keeps_the_users_edits_to_the_output_columns(run_cli, saved, tmp_path, suffix):
    scored = {"question": "Who?", "answer": "Ida", "risk": 0.9, "decision": "flagged", "flagged": True}
    scored |= {"window": 0.5, "familiar": True}
    failed = dict.fromkeys(["risk", "decision", "flagged", "window", "familiar"])
    cases = [
        ({}, {}),
        (failed | {"error": "row 2 of in.csv: the answer is empty."}, {}),
        ({"decision": "approved"}, {"decision": "approved"}),
        ({"decision": "clear"}, {"decision": "clear", "flagged": "True"}),
        ({"flagged": False}, {"decision": "flagged", "flagged": "False"}),
        ({"error": "wrong year"}, {"error": "wrong year"}),
        (failed | {"error": "ask Bo", "decision": "clear"}, {"error": "ask Bo", "decision": "clear"}),
    ]
    with RowWriter(tmp_path / f"edited.{suffix}") as writer:
        writer.write(scored | edits for edits, _ in cases)
    status, out, _ = run_cli("score", saved, tmp_path / f"edited.{suffix}")
    for row, (_, expected) in zip(parse_json_lines(out), cases, strict=True):
        originals = {name: str(v) for name, v in row.items() if "_original" in name and v not in (None, "")}
        assert status == 0 and originals == {f"{name}_original": value for name, value in expected.items()}


def test_a_consistent_edit_of_a_decision_is_kept_and_the_output_resumes(run_cli, saved, data, tmp_path):
    rows = parse_json_lines(run_cli("score", saved, data)[1])
    decision = "clear" if rows[0]["decision"] == "flagged" else "flagged"
    rows[0] |= {"decision": decision, "flagged": decision == "flagged", "familiar": True}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):
        status, _, err = run_cli("score", saved, tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl")
    first, *others = parse_json_lines((tmp_path / "out.jsonl").read_text())
    assert status == 0 and "Resumed" in err and first["decision_original"] == decision
    assert all(list(row) == list(rows[1]) for row in others)


@pytest.mark.parametrize("options", [[], ["--sentences"]])
def test_score_marks_chunked_rows_and_rescoring_replaces_the_mark(run_cli, saved, tmp_path, options):
    contexts = ["The river.", "The river is in the city. " * 200]
    rows = [{"question": "Who?", "answer": "The city.", "context": context} for context in contexts]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    assert run_cli("score", saved, tmp_path / "in.json", "--out", tmp_path / "out.csv", *options)[0] == 0
    assert pd.read_csv(tmp_path / "out.csv").chunked.tolist() == [False, True]
    rescored = parse_json_lines(run_cli("score", saved, tmp_path / "out.csv")[1])
    assert [row["chunked"] for row in rescored] == [False, True] and "original" not in str(rescored)


def test_score_reads_standard_input_as_it_reads_a_file(run_cli, saved, data, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data.read_bytes())))
    status, out, _ = run_cli("score", saved, "-")
    assert status == 0 and len(parse_json_lines(out)) == len(TEST) and out == run_cli("score", saved, data)[1]


def test_the_users_columns_survive_under_original_names(run_cli, saved, tmp_path):
    (tmp_path / "in.csv").write_text(
        "question,answer,risk,flagged,risk_original,error\nq,a,0.5,True,older,typo\n"
    )
    status, out, _ = run_cli("score", saved, tmp_path / "in.csv")
    expected = {"risk_original_original": "0.5", "flagged_original": "True", "risk_original": "older"}
    assert status == 0 and parse_json_lines(out)[0].items() >= (expected | {"error_original": "typo"}).items()


def test_input_options_reach_the_reader_and_the_columns_are_printed(run_cli, saved, tmp_path):
    frame = TEST.to_pandas().rename(columns={"question": "Query", "answer": "Réponse"})
    frame["verdict"] = frame.pop("hallucinated").map({True: "Bad", False: "Fine"})
    frame.to_csv(tmp_path / "in.csv", index=False, encoding="cp1252")
    options = ["--encoding", "cp1252", "--column", "answer=Réponse"]
    options += ["--label-map", "bad=hallucinated", "--label-map", "Fine=truthful"]
    status, out, err = run_cli("evaluate", saved, tmp_path / "in.csv", "--json", *options)
    assert status == 0 and "question='Query', answer='Réponse', label='verdict'; no context" in err
    TEST.to_pandas().to_csv(tmp_path / "plain.csv", index=False)
    expected = json.loads(run_cli("evaluate", saved, tmp_path / "plain.csv", "--json")[1])
    assert json.loads(out)["metrics"]["risk"] == expected["metrics"]["risk"]


def test_the_command_line_filters_no_warning(run_cli, saved, tmp_path):
    (tmp_path / "in.csv").write_text("question,answer\nq,a\n,b\n")
    with pytest.warns(UserWarning, match="empty question"):
        run_cli("score", saved, tmp_path / "in.csv")


def test_red_flags_and_generate_match_python(run_cli, detector, saved, tmp_path):
    flags = json.loads(run_cli("red-flags", saved, "--top", 3, "--json")[1])
    assert [flag["latent"] for flag in flags] == detector.red_flags(3).latent.tolist()
    assert len(run_cli("red-flags", saved, "--top", 3)[1].splitlines()) == 4
    (tmp_path / "passage").write_text("The river.")
    status, out, _ = run_cli(
        "generate", saved, "Where?", "--context", tmp_path / "passage", "--max-new-tokens", 5
    )
    assert status == 0 and detector.generate("Where?", "The river.", 5).headline in out


def test_input_errors_exit_with_2_before_any_model_loads(run_cli, saved, data, tmp_path, monkeypatch):
    monkeypatch.setattr("halluscope.model.HookedModel.__init__", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bare.csv").write_text("question,answer,label\na,b,1\n")
    (tmp_path / "link.csv").symlink_to(data)
    for arguments, message in [
        (["fit", "missing.csv"], "missing.csv"),
        (["fit", "bare.csv"], "--label-means"),
        (["fit", "bare.csv", "--label-means", "truthful"], "Too few questions"),
        (["fit", data, "--out", tmp_path], "is not a detector"),
        (["fit", data, "--out", saved], "--overwrite"),
        (["fit", data, "--probes", "centriod"], "Unknown probe"),
        (["fit", data, "--test-size", 20], "fraction"),
        (["fit", data, "--column", "answer"], "FIELD=COLUMN"),
        (["evaluate", tmp_path, data], "not a saved detector"),
        (["score", saved, data, "--out", data], "is the input"),
        (["score", saved, data, "--out", "link.csv"], "is the input"),
        (["fit", data, "--label-map", "Bad=maybe"], "WORD=hallucinated"),
        (["red-flags", saved, "--by", "luck"], "by must be one of"),
        (["generate", saved, "Q?", "--on-risk", "panic"], "Unknown on_risk"),
        (["generate", saved, "Q?", "--context", "missing.txt"], "missing.txt"),
    ]:
        status, out, err = run_cli(*arguments)
        assert (status, out) == (2, "") and message in err, arguments
    assert not (tmp_path / "runs").exists()


def test_help_imports_nothing_heavy():
    heavy = {"torch", "numpy", "pandas", "plotly"}
    code = f"import sys, halluscope.cli.commands; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_killed_extraction_resumes_and_the_probes_then_need_no_forward_pass(
    run_cli, save_tiny_model, tmp_path, monkeypatch
):
    examples, cache = synthetic.examples(400), tmp_path / "cache"
    examples.to_pandas().to_csv(tmp_path / "in.csv")
    command = ["extract", tmp_path / "in.csv", "--model", save_tiny_model("llama"), "--cache", cache]
    with subprocess.Popen([*COMMAND, *command]) as child:
        while child.poll() is None and not list(cache.rglob("*.safetensors")):
            time.sleep(0.01)
        child.send_signal(signal.SIGKILL)
    written = set(cache.rglob("*.safetensors"))
    assert run_cli(*command)[0] == 0 and set() < written < set(cache.rglob("*.safetensors"))
    monkeypatch.setattr("halluscope.model.engine.backend.Backend.run", None)
    # A fit also reads a bounded sample for the stop threshold, and one text for the model's fingerprint.
    monkeypatch.setattr("halluscope.detector.training.add_stop_samples", lambda fitted, *_: fitted.state)
    monkeypatch.setattr("halluscope.detector.detector.compute_model_fingerprint", lambda _: {})
    assert (
        hs.Detector(hs.HookedModel(save_tiny_model("llama"), cache=cache)).fit(examples[:200]).threshold > 0
    )


def launch_two_processes(*arguments, rank_variable="RANK", size_variable="WORLD_SIZE"):
    """Run two CPU processes with the environment that a launcher gives them, and return their stdout."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    children = [
        subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | environment | {rank_variable: str(rank), size_variable: "2"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    outputs = [child.communicate(timeout=300)[0] for child in children]
    assert [child.returncode for child in children] == [0, 0]
    return outputs


def test_two_mpi_processes_score_as_one_does(run_cli, saved, data):
    first, second = launch_two_processes(
        "score", saved, data, rank_variable="OMPI_COMM_WORLD_RANK", size_variable="OMPI_COMM_WORLD_SIZE"
    )
    pd.testing.assert_frame_equal(
        *(pd.DataFrame(parse_json_lines(out)) for out in (first, run_cli("score", saved, data)[1])), atol=1e-4
    )
    assert not second


def test_two_processes_extract_as_one_does(model, data, tmp_path, monkeypatch):
    launch_two_processes("extract", data, "--model", model.name, "--cache", tmp_path / "cache")
    expected = model.extract(TEST)
    monkeypatch.setattr("halluscope.model.engine.backend.Backend.run", None)
    actual = hs.HookedModel(model.name, cache=tmp_path / "cache").extract(TEST)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2
    assert (actual.resid_mean - expected.resid_mean).abs().max() < 1e-3 and (
        actual.lookback - expected.lookback
    ).abs().max() < 1e-4


def test_fit_without_data_names_the_general_set_and_leads_with_held_out_domains(
    run_cli, save_tiny_model, tmp_path
):
    status, out, _ = run_cli(
        "fit", "--model", save_tiny_model("llama"), "--probes", "likelihood", "--out", tmp_path / "d"
    )
    first_line = out.splitlines()[0]
    assert status == 0 and "built-in general set" in first_line and "held-out domains" in first_line
    assert "surprisal" in json.loads((tmp_path / "d/metrics.json").read_text())["metrics"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_score_writes_sentences_and_a_later_run_drops_them(run_cli, saved, detector, tmp_path, suffix):
    row = {"question": "Who?", "answer": "The city. The book.", "context": ["", "The river.", "The author."]}
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(row | {'answer': ''})}\n{json.dumps(row)}\n")
    output_path = tmp_path / f"out.{suffix}"
    assert run_cli("score", saved, tmp_path / "in.jsonl", "--sentences", "--out", output_path)[0] == 1
    if suffix == "csv":
        sentences = json.loads(pd.read_csv(output_path).sentences[1])
    else:
        sentences = parse_json_lines(output_path.read_text())[1]["sentences"]
    expected = detector.score(row).sentences
    assert [(s["evidence"], s["passage"]) for s in sentences] == list(
        zip(expected.evidence, expected.passage, strict=True)
    )
    assert all(row["context"][s["passage"]] == s["evidence"] for s in sentences)
    assert "sentences" not in parse_json_lines(run_cli("score", saved, output_path)[1])[1]


def test_rescoring_keeps_a_sentences_column_that_the_user_added(run_cli, saved, data, tmp_path):
    row = parse_json_lines(run_cli("score", saved, data)[1])[0] | {"sentences": 3}
    (tmp_path / "edited.jsonl").write_text(json.dumps(row))
    assert parse_json_lines(run_cli("score", saved, tmp_path / "edited.jsonl")[1])[0]["sentences"] == 3


def test_fit_adds_contradictions_of_a_directory_of_documents(run_cli, save_tiny_model, data, tmp_path):
    (directory := tmp_path / "documents").mkdir()
    fit = ["fit", data, "--documents", directory, "--model", save_tiny_model("llama"), "--probes", "window"]
    assert ".txt or .md files" in run_cli(*fit)[2]
    for number in range(10):
        (directory / f"{number}.md").write_text(f"The café at number {number} was built in 1970.", "utf-16")
    assert "0.md is not UTF-8 text" in run_cli(*fit)[2]
    assert run_cli(*fit, "--encoding", "utf-8", "--out", tmp_path / "d")[0] == 2
    for path in directory.iterdir():
        path.write_text(path.read_text("utf-16"), "utf-8-sig")
    status, _, messages = run_cli(*fit, "--out", tmp_path / "d")
    assert status == 0 and "52 answers to 18 questions" in messages


def test_check_shows_built_in_answers_and_the_name_works_in_other_commands(run_cli, shipped, model, data):
    status, out, _ = run_cli("check", "--model", model.name)
    assert status == 0 and out.count("Answer:") == 4 and "4. Refusal" in out and "Evidence:" in out
    for command in (["score", "general", data], ["red-flags", "general"]):
        assert run_cli(*command, "--model", model.name)[0] == 0


def test_check_keeps_every_row_and_shows_text_as_text(run_cli, saved, tmp_path):
    answers = ["the \x1b[2J[red]<script>x</script> city", "", "é" * 600, "the river"]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"question": "a", "answer": a}) for a in answers))
    status, out, err = run_cli(
        "check", tmp_path / "in.jsonl", "--detector", saved, "--html", tmp_path / "a.html"
    )
    blocks = out.strip().split("\n\n")
    assert status == 1 and "2 of the rows" in err and "\x1b" not in out
    assert [block.startswith(f"{number}. Error") for number, block in enumerate(blocks, 1)] == [0, 1, 1, 0]
    assert r"the \x1b[2J[red]<script>x</script> city" in blocks[0] and "the river" in blocks[3]
    page = (tmp_path / "a.html").read_text()
    assert "Answer 4" in page and "<script>x" not in page


def test_check_prints_the_result_of_one_answer(run_cli, detector, saved):
    example = next(e for e, flagged in zip(TEST, detector.score_many(TEST).flagged, strict=True) if flagged)
    result = detector.score(example)
    _, out, _ = run_cli(
        "check", "--question", example.question, "--answer", example.answer, "--detector", saved
    )
    assert result.headline in out and f'Marked:   "{result.spans.text[0]}"' in out


@pytest.mark.parametrize(
    "arguments", [["--question", "a"], ["a.csv", "--answer", "b"], ["--answer", " "], ["--html", "a.csv"]]
)
def test_check_refuses_invalid_arguments_before_loading(run_cli, arguments):
    status, _, err = run_cli("check", *arguments, "--detector", "/missing")
    assert status == 2 and "not a saved detector" not in err
