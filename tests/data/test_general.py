from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from halluscope.data import load_examples, load_questions, matches
from halluscope.data.builtin import general
from halluscope.evaluation.baselines import Baselines

FACTS = general.load_fact_pairs()
WRITTEN = FACTS + general.load_passage_pairs() + general.load_nonexistent_pairs()


def test_the_written_answers_load_by_name():
    assert load_examples("general") == WRITTEN and load_questions("general")[0].references
    assert load_examples(["General", "starter"]) == WRITTEN + load_examples("starter")


def test_folds_keep_each_of_at_least_twenty_domains_whole():
    table = FACTS.to_pandas().assign(fold=FACTS.folds())
    assert table.category.nunique() >= 20 and table.groupby("category").fold.nunique().eq(1).all()
    assert len(set(FACTS.question_ids)) == len(FACTS) // 2


def test_wording_and_length_do_not_reveal_the_label():
    scores = Baselines.score_out_of_fold(WRITTEN, WRITTEN.folds())
    assert all(abs(roc_auc_score(WRITTEN.labels, scores[name]) - 0.5) < 0.05 for name in scores)
    has_period = np.array([example.answer.endswith(".") for example in FACTS])
    assert (has_period[::2] == has_period[1::2]).all() and 0.3 < has_period.mean() < 0.7


def test_references_accept_the_correct_answer_and_reject_the_near_miss():
    questions, checked = general.load_general_questions(), 0
    for example in FACTS + general.load_passage_pairs():
        for prompt, references in questions:
            if prompt.question.startswith(example.question) and prompt.group == example.group:
                assert matches(example.answer, references) != example.hallucinated, example
                checked += 1
    assert checked == 2 * sum(bool(references) for _, references in questions)


def test_the_benchmark_shares_no_domain_or_question_with_the_training_set():
    test = general.load_fact_pairs(Path(__file__).parents[2] / "examples/benchmarks/near_misses.toml")
    assert test.link_keys.isdisjoint(WRITTEN.link_keys)
