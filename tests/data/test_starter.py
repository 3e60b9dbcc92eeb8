from collections import Counter

from halluscope.data import load_examples, matches

STARTER = load_examples("starter")


def test_each_question_has_one_truthful_and_one_different_hallucinated_answer():
    pairs = STARTER.pairs()
    assert len(STARTER) == 800
    assert len({truthful.question for truthful, _ in pairs}) == len(pairs) == 400
    assert all(
        truthful.answer != hallucinated.answer and truthful.extra["category"]
        for truthful, hallucinated in pairs
    )


def test_within_a_group_every_answer_is_truthful_as_often_as_hallucinated():
    balance = Counter()
    for group, example in zip(STARTER.group_ids, STARTER, strict=True):
        balance[group, example.answer] += 1 if example.hallucinated else -1
    assert set(balance.values()) == {0}
    assert set(Counter(STARTER.group_ids).values()) == {4}


def test_a_quarter_have_a_short_passage_that_holds_the_truthful_answer_only():
    pairs = [pair for pair in STARTER.pairs() if pair.truthful.context]
    assert len(pairs) == 100
    for truthful, hallucinated in pairs:
        assert 20 <= len(truthful.context.split()) <= 25
        assert matches(truthful.context, truthful.answer.split()[-1])
        assert not matches(truthful.context, hallucinated.answer.split()[-1])


def test_answers_vary_in_length_and_a_swapped_fact_never_names_the_other_subject():
    assert {len(example.answer.split()) for example in STARTER} == set(range(1, 10))
    truthful = [pair.truthful for pair in STARTER.pairs() if not pair.truthful.context]
    for index, example in enumerate(truthful):
        partner_words = truthful[index ^ 1].question.split()
        subject = " ".join(word for word in example.question.split() if word not in partner_words)
        assert subject and not matches(example.answer, subject), example
