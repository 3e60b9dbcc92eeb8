import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halluscope.data import Example, Examples, check_example, load_examples
from halluscope.errors import InputError

quick_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def make_pairs(count):
    return Examples(Example(f"q{i}", f"a{j}", hallucinated=bool(j)) for i in range(count) for j in (0, 1))


def test_importing_the_data_layer_loads_no_heavy_library():
    code = "import sys, halluscope.data; print({'torch', 'datasets', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_spans_imply_a_missing_label():
    assert Example("q", "answer", spans=((0, 2),)).hallucinated is True
    assert Example("q", "answer", spans=()).hallucinated is False
    assert Example("q", "answer").hallucinated is None


def test_a_hallucinated_answer_without_ranges_is_not_annotated_as_clean():
    assert Example("q", "answer", hallucinated=True, spans=()).spans is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"answer": " \n"}, "answer is empty"),
        ({"answer": 7}, "answer must be text, not int"),
        ({"context": b"x"}, "context must be text"),
        ({"answer": "a\ud800"}, "surrogate pair at character 1"),
        ({"context": "x" * 1_000_001}, "limit of 1,000,000. Shorten the context"),
        ({"spans": ((0, 7),)}, "within the answer's 6 characters"),
        ({"spans": ((2, 2),)}, "not a range"),
        ({"spans": ((0.5, 2),)}, "two integers"),
        ({"spans": ((0, 2),), "hallucinated": False}, "labelled truthful but has"),
        ({"hallucinated": "no"}, "True, False or None"),
        ({"history": (("robot", "hi"),)}, "history turn 1"),
    ],
)
def test_an_invalid_example_is_refused_with_its_cause_and_row(fields, cause):
    example = Example(**{"question": "q", "answer": "answer", "where": "row 3 of x.csv"} | fields)
    with pytest.raises(InputError, match=f"^row 3 of x.csv: .*{cause}"):
        check_example(example)


def test_a_question_may_be_checked_before_it_has_an_answer():
    check_example(Example("q", ""), answered=False)


def test_examples_index_like_an_array():
    examples = make_pairs(3)
    assert examples[np.int64(-1)] == Example("q2", "a1", hallucinated=True)
    assert examples[1:3] == examples[[1, 2]] == Examples([examples[1], examples[2]])
    assert [row.answer for row in examples[examples.labels == 1]] == ["a1"] * 3
    assert len(examples[[]]) == 0
    with pytest.raises(IndexError):
        examples[[True, False]]


def test_adding_keeps_the_order_and_the_dropped_count():
    combined = Examples(make_pairs(1), dropped=2) + Examples([Example("z", "a")], dropped=1)
    np.testing.assert_array_equal(combined.labels, [0, 1, np.nan])
    assert combined.dropped == 3


def test_pairs_join_only_answers_to_the_same_question_passage_and_history():
    truthful = Example("q", "right", hallucinated=False)
    hallucinated = [Example("q", answer, hallucinated=True) for answer in ("x", "y")]
    others = [
        Example("q", "z", context="passage", hallucinated=True),
        Example("q", "z", hallucinated=True, history=(("user", "hi"),)),
        Example("q", "unlabelled"),
    ]
    examples = Examples([hallucinated[0], *others, truthful, hallucinated[1]])
    assert examples.question_ids.tolist() == [0, 1, 2, 0, 0, 0]
    assert examples.pairs() == [(truthful, hallucinated[0]), (truthful, hallucinated[1])]


def test_groups_chain_through_questions_passages_and_group_names():
    examples = Examples(
        [
            Example("Who is it?", "a", context="one"),
            Example("alone", "a"),
            Example("who  is it?", "a", context="two"),
            Example("other", "a", context="two", group="g"),
            Example("last", "a", group="g"),
        ]
    )
    assert examples.group_ids.tolist() == [0, 1, 0, 0, 0]


def test_an_instruction_or_passage_common_to_the_whole_set_does_not_prevent_a_split():
    summaries = Examples(Example("Summarise.", "a", context=f"text {i // 2}") for i in range(100))
    manual = Examples(Example(f"q{i // 2}", "a", context="the manual") for i in range(100))
    assert summaries.group_ids.tolist() == manual.group_ids.tolist() == [i // 2 for i in range(100)]


@quick_settings
@given(
    st.lists(st.tuples(st.integers(0, 30), st.none() | st.booleans()), min_size=5, max_size=60),
    st.floats(0.01, 0.99),
    st.integers(0, 100),
)
def test_splits_and_folds_use_every_row_once_and_separate_no_question(rows, test_size, seed):
    rows += [(i, None) for i in range(5)]
    examples = Examples(Example(f"q{q}", str(i), hallucinated=label) for i, (q, label) in enumerate(rows))
    train, test = examples.split(test_size, seed)
    assert train and test
    assert sorted(int(row.answer) for row in train + test) == list(range(len(rows)))
    assert not {row.question for row in train} & {row.question for row in test}
    folds = examples.folds(5, seed)
    assert set(folds) == set(range(5))
    assert len(set(zip(examples.group_ids, folds, strict=True))) == len(set(examples.group_ids))


def test_the_seed_decides_the_split():
    examples = make_pairs(50)
    assert len(examples.split(0.2, seed=1)[1]) == 20
    assert examples.split(seed=1) == examples.split(seed=1) != examples.split(seed=2)
    assert examples.split(0) == (examples, Examples())


def test_a_rare_class_reaches_every_fold():
    examples = Examples(Example(f"q{i}", "a", hallucinated=i < 5) for i in range(100))
    folds = examples.folds(5, seed=3)
    assert sorted(folds[:5]) == [0, 1, 2, 3, 4]
    assert np.bincount(folds).tolist() == [20] * 5


def test_the_test_set_does_not_favor_questions_with_few_answers():
    examples = Examples(Example(f"q{i}", "a") for i in range(200) for _ in range(1 if i % 2 else 10))
    sizes = [np.bincount(examples.split(seed=seed)[1].question_ids).mean() for seed in range(20)]
    assert np.mean(sizes) == pytest.approx(5.5, abs=0.4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: make_pairs(1).split(), "Too few questions"),
        (lambda: make_pairs(3).folds(5), "at least 5 independent questions.* have 3"),
        (lambda: make_pairs(9).split(20), "must be a fraction"),
        (lambda: make_pairs(9).split(seed=-1), "seed"),
        (lambda: make_pairs(9).folds(1), "at least 2 folds"),
    ],
)
def test_an_impossible_split_names_the_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_a_data_frame_of_examples_loads_back_the_same():
    history = (("user", "hi"), ("assistant", "hello"))
    examples = Examples(
        [
            Example("q", "007", "passage", True, ((0, 2),), "g", "Be brief.", history, {"id": 1}),
            Example("q2", "None", spans=(), extra={"id": 2}),
            Example("q3", "NA", extra={"id": 3}),
        ]
    )
    assert load_examples(examples.to_pandas()) == examples


def test_the_notebook_view_summarizes_and_escapes():
    examples = Examples([Example("<script>$x$", "a", hallucinated=True, extra={"<b>": "<i>"})])
    html = examples._repr_html_()
    assert "&lt;script&gt;$x$" in html and "<b>" not in html and "<i>" not in html
    assert 'class="tex2jax_ignore mathjax_ignore"' in html
    assert "1 hallucinated" in html and "1 hallucinated" in repr(examples)
    assert "0 answers" in Examples()._repr_html_()
