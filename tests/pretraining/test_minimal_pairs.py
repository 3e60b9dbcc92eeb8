import json
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

PACKAGE_PARENT = Path(__file__).parents[2] / "examples" / "pretraining"
sys.path.insert(0, str(PACKAGE_PARENT))

from minimal_pairs import edit_answers, edit_passages, generate_pairs, restyle_row  # noqa: E402
from minimal_pairs.values import Variable  # noqa: E402

PASSAGE = (
    "The ferry company was founded by Marta Quill in 1921. Its fares rose after the harbour was rebuilt. "
    "In 1954, the route was sold to Henrik Aldous for a modest sum. The crossing takes 40 minutes in calm "
    "weather. Bicycles are not carried on the evening service."
)
FAITHFUL_ROW = {
    "question": "How long is the trip?",
    "context": PASSAGE,
    "answer": "In calm weather, expect a crossing of 40 minutes.",
    "group": "ferry",
}


@pytest.fixture(scope="module")
def generated_rows():
    return generate_pairs(3000, seed=0)


@pytest.fixture(scope="module")
def all_rows(generated_rows):
    return generated_rows + edit_passages([PASSAGE], 100, seed=0) + edit_answers([FAITHFUL_ROW], 20, seed=0)


def extract_span_texts(row):
    return [row["answer"][start:end] for start, end in row["spans"]]


def test_spans_are_ordered_and_only_in_wrong_answers(all_rows):
    assert len(all_rows) == 3120
    for row in all_rows:
        assert bool(row["spans"]) == row["hallucinated"]
        assert len(row["span_kinds"]) == len(row["spans"])
        offsets = [offset for span in row["spans"] for offset in span]
        assert offsets == sorted(offsets)
        assert all(text and text == text.strip() for text in extract_span_texts(row))
        assert not re.search(r"[\ue000-\ue0ff{}]|@[A-Z]\b", row["answer"] + row["question"])


def test_pairs_share_the_prompt_and_differ_only_in_spans(all_rows):
    assert set(Counter(row["pair"] for row in all_rows).values()) == {2}
    for right, wrong in zip(all_rows[::2], all_rows[1::2], strict=True):
        assert all(right[key] == wrong[key] for key in ("pair", "question", "context", "history", "group"))
        assert right["answer"] != wrong["answer"]
        offsets = [0, *(offset for span in wrong["spans"] for offset in span), None]
        unchanged = [
            wrong["answer"][start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True)
        ]
        assert re.fullmatch(
            ".*".join(re.escape(text.strip(" ,")) for text in unchanged), right["answer"], re.S
        )


def test_rows_depend_only_on_the_seed():
    program = "import json, minimal_pairs; print(json.dumps(minimal_pairs.generate_pairs(200, 3)))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE_PARENT)
    assert json.loads(output) == generate_pairs(200, 3) != generate_pairs(200, 4)


def test_answer_alone_does_not_predict_a_contradiction(generated_rows):
    rows = [row for row in generated_rows if not re.match("invented|false_disclaimer", row["error_kind"])]
    labels, groups = [row["hallucinated"] for row in rows], [row["group"] for row in rows]

    def compute_auroc(texts):
        features = TfidfVectorizer().fit_transform(texts)
        options = {"groups": groups, "cv": GroupKFold(3), "scoring": "roc_auc"}
        return cross_val_score(LogisticRegression(), features, labels, **options).mean()

    assert compute_auroc([row["answer"] for row in rows]) == pytest.approx(0.5, abs=0.04)
    assert compute_auroc([row["answer"] + " not" * row["hallucinated"] for row in rows]) > 0.8


def test_edited_answer_is_right_exactly_when_its_source_agrees():
    rows = edit_answers([FAITHFUL_ROW], 20, seed=0)
    assert {row["context"] == PASSAGE for row in rows} == {True, False}
    for row in rows:
        duration = re.search(r"\d\d (minutes|hours)", re.sub("[*`]", "", row["answer"]))[0]
        assert (duration not in row["context"]) == row["hallucinated"]


def test_approximation_is_true_of_its_value_and_false_of_the_other():
    rng, variable, checked_count = random.Random(0), Variable("2..900"), 0
    for _ in range(500):
        values = rng.sample(variable.domain, 2)
        for index, text in enumerate(variable.format_approximations(*values, rng) or []):
            numbers = [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]
            if len(numbers) == 2:
                low, high = numbers
            elif re.match("less|under|below", text):
                low, high = 0, numbers[0] - 1
            elif re.match("more|over|above", text):
                low, high = numbers[0] + 1, 900
            else:
                low, high = numbers[0] * 0.88, numbers[0] * 1.12
            assert low <= values[index] <= high and not low <= values[1 - index] <= high
            checked_count += 1
    assert checked_count > 500


def test_restyle_row_moves_spans_and_ignores_the_label():
    row = {"answer": "The fee is $45. It is not refundable. Ask Dr. Lee.", "spans": [[11, 14], [22, 25]]}
    for seed in range(200):
        styled = restyle_row(row, random.Random(seed))
        assert styled["answer"] != row["answer"]
        assert extract_span_texts(styled) == ["$45", "not"]
        assert restyle_row({**row, "spans": []}, random.Random(seed))["answer"] == styled["answer"]


def test_odd_count_is_rejected():
    with pytest.raises(ValueError, match="even number of rows, got 3"):
        generate_pairs(3, seed=0)
