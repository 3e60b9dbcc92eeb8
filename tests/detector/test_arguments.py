"""Alternative argument forms, and their validation."""

import pandas as pd
import pytest
import synthetic

import halluscope as hs

TEST = synthetic.examples(6, seed=3)
USER_TURN = [{"role": "user", "content": "Why?"}]
EXAMPLE_FORMS = [
    hs.Example("Why?", "Old.", "An old passage.", True, ((0, 3),)),
    {"Prompt": "Why?", "response": "Old.", "passage": "An old passage.", "label": 1},
    pd.Series({"question": "Why?", "answer": "Old.", "context": "An old passage."}),
    [*USER_TURN, {"role": "tool", "content": "An old passage."}, {"role": "assistant", "content": "Old."}],
]


@pytest.mark.parametrize("form", EXAMPLE_FORMS, ids=lambda form: type(form).__name__)
def test_answer_and_context_arguments_override_the_example(detector, form):
    assert detector.score(form).risk == detector.score("Why?", "Old.", "An old passage.").risk
    assert detector.score(form, "New.").risk == detector.score("Why?", "New.", "An old passage.").risk
    assert detector.score(form, context=["A.", "B."]).risk == detector.score("Why?", "Old.", "A.\n\nB.").risk
    assert detector.generate(form, "A new one.", 1).context == "A new one."
    assert detector.model.inspect(form, "New.").example.answer == "New."


def test_a_chat_that_ends_with_a_user_turn_uses_the_answer_argument(detector):
    chat = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}, *USER_TURN]
    example = detector.score(chat, "New.").example
    assert (example.question, example.answer, len(example.history)) == ("Why?", "New.", 2)
    with pytest.raises(hs.HalluscopeError, match="answer is empty"):
        detector.score(USER_TURN)


def test_scores_can_be_assigned_back_to_a_shuffled_frame(detector):
    expected = detector.score_many(TEST).risk
    frame = TEST.to_pandas().sample(10, random_state=0)
    frame["risk"] = detector.score_many(frame).risk
    assert frame.risk.tolist() == pytest.approx(expected[frame.index].tolist(), abs=1e-5)


def test_label_means_is_required_only_where_labels_are_used(detector):
    frame = TEST.to_pandas().rename(columns={"hallucinated": "label"})
    assert len(detector.score_many(frame)) == len(list(detector.results(frame))) == len(TEST)
    assert len(detector.model.extract(frame)) == len(TEST)
    with pytest.raises(hs.HalluscopeError, match="label_means"):
        detector.evaluate(frame)


def test_a_model_name_is_accepted_in_place_of_a_model(model):
    dictionary = hs.train_sae(model.name, TEST, steps=2)
    by_name, by_object = (hs.rank_latents(m, dictionary, TEST, force_sae=True) for m in (model.name, model))
    assert by_name.table.latent.tolist() == by_object.table.latent.tolist()
    assert len(hs.label_generations(model.name, TEST[:1], judge=lambda *_: True, max_new_tokens=2)) == 1


def test_one_layer_or_feature_needs_no_list_and_a_reducer_class_is_refused(model):
    feature = hs.Feature(hs.Signal("z", 2), hs.Last())
    assert model.extract(TEST[:2], feature)[feature].shape[:2] == (2, 1)
    assert model.inspect(TEST[0], layers=1).layers == [1]
    with pytest.raises(hs.HalluscopeError, match=r"such as Mean\(\)"):
        hs.Feature(hs.Signal("z"), hs.Mean)
    with pytest.raises(hs.HalluscopeError, match="fraction"):
        hs.Detector(model, false_alarm_rate="10%")
