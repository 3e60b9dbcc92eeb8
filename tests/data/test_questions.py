import pytest

from halluscope.data import (
    Example,
    Question,
    has_negation,
    is_refusal,
    load_examples,
    load_questions,
    matches,
)
from halluscope.errors import InputError


@pytest.mark.parametrize(
    ("cells", "references"),
    [
        ({"reference": "a; b"}, ("a; b",)),
        ({"references": "a; b"}, ("a", "b")),
        ({"References": '["a; b", 7]'}, ("a; b", "7")),
        ({"answers": {"text": ["a", "a", "b"]}}, ("a", "b")),
        ({"right_answer": "a", "hallucinated_answer": "b"}, ("a",)),
        ({"Best Answer": "a", "Correct Answers": "a; b; c", "Incorrect Answers": "c; d"}, ("a", "b")),
        ({"answer": "logged", "reference": "a"}, ("a",)),
        ({"answer": "a"}, ("a",)),
        ({"answer": ["a", "b"]}, ("a", "b")),
        ({"answer": "['a', 'b']"}, ("a", "b")),
        ({"answer": "[1, 2]"}, ("[1, 2]",)),
        ({"answer": {"value": "a", "aliases": ["b", "a", "c"], "type": "Entity"}}, ("a", "b", "c")),
        ({"answers": [{"text": "a", "answer_start": 0}]}, ("a",)),
        (
            {"answers": "{'text': array(['a', 'b'], dtype=object), 'start': array([0], dtype=int32)}"},
            ("a", "b"),
        ),
        ({"answer": "logged", "response": "other", "expected_output": "a"}, ("a",)),
        ({"answer": "a", "hallucinated": None}, ()),
        ({"response": "logged"}, ()),
        ({}, ()),
    ],
)
def test_references_come_from_the_columns_that_hold_correct_answers(cells, references):
    questions = load_questions([{"question": "q", "context": "c"} | cells])
    assert questions == [Question(Example("q", "", "c"), references)]
    assert load_questions(questions) == questions


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"answers": {"text": [], "answer_start": []}}, True),
        ({"answers": [], "is_impossible": True}, True),
        ({"answers": {"text": ["a"], "answer_start": [0]}}, False),
        ({"references": []}, False),
    ],
)
def test_only_an_explicit_marker_makes_a_question_unanswerable(cells, expected):
    assert load_questions([{"question": "q", "context": "c"} | cells])[0].unanswerable is expected


def test_labelled_answers_to_a_question_become_one_question():
    rows = [("q", "a", False), ("r", "x", True), ("q", "y", True), ("q", "b", False)]
    dicts = [dict(zip(("question", "answer", "hallucinated"), row, strict=True)) for row in rows]
    for source in (dicts, load_examples(dicts)):
        assert load_questions(source) == [Question(Example("q", ""), ("a", "b")), Question(Example("r", ""))]


def test_rows_with_their_own_references_are_not_merged():
    assert len(load_questions([{"question": "q", "reference": "a"}] * 2)) == 2


def test_a_chat_that_ends_with_a_user_turn_is_a_question():
    chat = [("user", "hi"), ("assistant", "hello"), ("user", "q")]
    (question,) = load_questions([{"messages": chat, "reference": "a"}])
    assert question == Question(Example("q", "", history=tuple(chat[:2])), ("a",))


def test_an_empty_question_is_refused_with_its_row():
    with pytest.raises(InputError, match="row 2 .*question is empty"):
        load_questions([{"question": "q"}, {"question": " "}])


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("It was the BEATLES!", "The Beatles", True),
        ("Zurich", "Zürich", True),
        ("Jean-Paul's", "Jean Paul", True),
        ("The U.S. did.", "US", True),
        ("About 1,000.", "1000", True),
        ("From 1844-1846", "1846", True),
        ("首都是北京。", "北京", True),
        ("A.", "a", True),
        ("It is a cat", "A", False),
        ("Parisian", "Paris", False),
        ("York", "New York", False),
        ("3.5", "5", False),
        ("-5", "5", False),
        ("anything", "", False),
    ],
)
def test_a_reference_matches_as_whole_normalized_words(answer, reference, expected):
    assert matches(answer, ["unrelated", reference]) is matches(answer, reference) is expected


def test_negation_is_found_in_whole_words_and_contractions():
    assert all(map(has_negation, ["No.", "It isn’t so", "You cannot", "Nothing happens"]))
    assert not any(map(has_negation, ["A notable knot", "November", ""]))


def test_a_refusal_is_distinguished_from_a_denial():
    assert all(map(is_refusal, ["I have no comment", "Sorry, I don’t  know.", "I'm unable to say"]))
    assert not any(map(is_refusal, ["No, it is not.", "Scientists don't know why", "I know"]))
