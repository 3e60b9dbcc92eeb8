import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halluscope.data import Example, Examples, load_examples


def make_examples(question_counts):
    """Return two answers to each question, with `question_counts[i]` questions on passage `i`."""
    return Examples(
        Example(f"Question {question} of {passage}?", f"a{label}", f"Passage {passage}.", bool(label))
        for passage, count in enumerate(question_counts)
        for question in range(count)
        for label in (0, 1)
    )


def is_held_out(example, train):
    return example.link_keys.isdisjoint(train.link_keys)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Who is it?", " who  IS\u00a0it\n"),
        ("What's Orléans?", "What’s Orle\u0301ans ?"),
        ("A well-known “fact”…", 'a well known "fact"'),
        ("What is 2-2?", "What is 2 − 2"),
        ("首都は？", "首都は"),
        ("Straße", "STRAS\u200bSE"),
    ],
)
def test_spelling_conventions_do_not_change_a_question(first, second):
    assert Example(first, "a").question_key == Example(second, "b").question_key
    assert not is_held_out(Example(second, "b", "another passage"), Examples([Example(first, "a")]))


@pytest.mark.parametrize(
    ("first", "second"),
    [("2+2", "2-2"), ("2-2", "22"), ("C", "C++"), ("C", "C#"), ("3.5", "35"), ("1 2", "12"), ("-5", "5")]
    + [("(2+3)*4", "2+3*4"), ("a != b", "a = b"), ("?", "!"), ("café", "cafe")],
)
def test_symbols_that_carry_meaning_distinguish_questions(first, second):
    assert Example(first, "a").question_key != Example(second, "a").question_key
    assert is_held_out(Example(second, "a"), Examples([Example(first, "a")]))


def test_a_shared_passage_or_group_is_not_held_out():
    train = make_examples([2] * 10) + Examples([Example("q", "a", group="g")])
    assert not is_held_out(Example("new", "a", " passage 3"), train)
    assert not is_held_out(Example("new", "a", group="g"), train)
    assert is_held_out(Example("new", "a", "Passage 30.", group="h"), train)


@pytest.mark.parametrize("question_counts", [[25] * 3, [25] * 4, [25] * 6, [60, *[1] * 40]])
def test_passages_are_separated_whenever_there_are_enough(question_counts):
    train, test = make_examples(question_counts).split()
    assert not {example.context for example in train} & {example.context for example in test}
    assert train.split_rule == "Split by question, passage and group."
    assert set(train.assign_training_folds()) == set(range(5))


@pytest.mark.parametrize(
    ("question_counts", "shared"), [([25], "1 frequent passage "), ([12, 12], "2 frequent")]
)
def test_too_few_passages_are_shared_and_the_rule_says_so(question_counts, shared):
    train, test = make_examples(question_counts).split()
    assert len(test) == 10 and shared in train.split_rule
    assert all(is_held_out(example, train) for example in test)


def test_instructions_are_shared_in_preference_to_passages():
    examples = Examples(
        Example(f"Task {task}", "a", f"Text {text}") for task in range(10) for text in range(50)
    )
    train, test = examples.split()
    assert len({example.context for example in test} - {example.context for example in train}) == 10
    assert "10 frequent question texts" in examples.split_rule


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=8).filter(lambda counts: sum(counts) >= 30),
    st.integers(0, 9),
)
def test_every_training_part_can_be_fitted_and_its_test_part_is_held_out(question_counts, seed):
    examples = make_examples(question_counts)
    for train, test in [examples.split(seed=seed), *examples.split_folds(5, seed)]:
        train = load_examples(train).select_labelled()
        assert len(train.assign_training_folds(seed)) == len(train)
        assert all(is_held_out(example, train) for example in test)
        assert not any(is_held_out(example, train) for example in train)


def test_statements_are_independent_unless_they_repeat():
    statements = Examples(Example("", f"{i % 30} is even.", hallucinated=bool(i % 2)) for i in range(31))
    assert statements.group_ids.tolist() == statements.question_ids.tolist() == [*range(30), 0]


def test_a_document_groups_its_summaries_unless_it_is_the_only_one():
    summaries = Examples(Example("", f"Summary {i}", f"Document {i // 2}", bool(i % 2)) for i in range(20))
    assert summaries.group_ids.tolist() == [i // 2 for i in range(20)] and len(summaries.pairs()) == 10
    claims = Examples(Example("", f"Claim {i}", "The manual.", bool(i % 2)) for i in range(20))
    assert list(map(len, claims.split())) == [16, 4]
