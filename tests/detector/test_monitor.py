import copy
import itertools

import numpy as np
import pytest
import synthetic
import torch
from transformers import AutoModelForCausalLM

import halluscope as hs
from halluscope.detector.training import add_stop_samples

QUESTION = "What is the capital?"


def compute_offline_risk(detector, steps):
    return detector.score(QUESTION, "".join(step.text for step in steps)).risk


def count_hooks(model):
    return sum(
        len(module._forward_hooks) + len(module._forward_pre_hooks)
        for module in [*model.lens.modules(), *model.backend.fused.model.modules()]
    )


@pytest.fixture(params=["llama", "spans", "mistral", "bloom"])
def any_detector(request, save_tiny_model):
    if request.param in ("llama", "spans"):
        return request.getfixturevalue("detector" if request.param == "llama" else "span_detector")
    return hs.Detector(save_tiny_model(request.param), "centroid,lookback,linear,likelihood").fit(
        synthetic.examples(15)
    )


def test_every_steps_risk_equals_the_score_of_the_answer_so_far(any_detector, monkeypatch):
    monkeypatch.setattr(hs.HookedModel, "template", "chat")  # no newline ends the answer
    steps = list(any_detector.stream(QUESTION, max_new_tokens=45, temperature=1.0, seed=1))[:45]
    ids = [step.token_id for step in steps]
    assert len(ids) > 10 and not set(ids) & any_detector.model.backend.get_end_token_ids()
    for n in (2, 3, 9, len(ids)):
        assert steps[n - 1].risk == pytest.approx(compute_offline_risk(any_detector, steps[:n]), abs=1e-4)
    assert steps[0].risk != pytest.approx(steps[-1].risk, abs=1e-4)


def test_greedy_tokens_are_those_of_transformers(detector, save_tiny_model):
    (prompt,) = detector.model.prompt_encoder.encode([hs.Example(QUESTION, "")])
    plain = AutoModelForCausalLM.from_pretrained(save_tiny_model("llama"))
    expected = plain.generate(prompt.ids[None], max_new_tokens=12, do_sample=False)[0, len(prompt.ids) :]
    assert [step.token_id for step in detector.stream(QUESTION, max_new_tokens=12)] == expected.tolist()


def test_the_end_of_turn_token_ends_the_answer_and_is_no_part_of_it(detector, monkeypatch):
    ends = set(range(0, len(detector.model.tokenizer), 4))
    monkeypatch.setattr(detector.model.backend, "get_end_token_ids", lambda: ends)
    for seed in range(5):
        ids = [step.token_id for step in detector.stream(QUESTION, temperature=5.0, seed=seed)]
        assert 0 < len(ids) < 40 and not ends & set(ids)


def test_a_tokens_signals_are_its_own(detector, red_flag_detector):
    *_, step = detector.stream(QUESTION, max_new_tokens=12)
    probe, h = detector.probes["centroid"], step.values["centroid", "mean"].flatten(1)
    expected = torch.cosine_similarity(h, probe.hallucinated[None]) - torch.cosine_similarity(
        h, probe.truthful[None]
    )
    assert step.signals["centroid"] == pytest.approx(float(expected), abs=1e-6)
    assert step.token_risk != step.risk
    steps = list(red_flag_detector.stream(QUESTION, max_new_tokens=12))
    fired = [(step.position, position) for step in steps for position in step.red_flags.position]
    assert len(fired) > 5 and all(expected == actual for expected, actual in fired)


def test_flag_returns_the_streamed_answer_with_its_last_risk(detector):
    steps = list(detector.stream(QUESTION, max_new_tokens=10))
    result = detector.generate(QUESTION, max_new_tokens=10)
    assert result.answer == "".join(step.text for step in steps) == "".join(result.tokens.token)
    assert result.risk == pytest.approx(steps[-1].risk, abs=1e-5) and not result.stopped


def test_stop_halts_at_the_first_step_over_the_stop_threshold_and_says_why(detector):
    sensitive = copy.copy(detector)
    sensitive.false_alarm_rate = 0.9
    options = {"max_new_tokens": 30, "temperature": 1.0, "top_p": 1.0, "seed": 0}
    steps = list(sensitive.stream(QUESTION, **options))
    risk_model = sensitive.fitted_detector.risk_model
    threshold = risk_model.get_stop_threshold("all")
    first = next(s for s in steps if s.raw_logit > threshold and len(s.build_result().tokens) >= 3)
    result = sensitive.set_threshold(1 - 1e-9).generate(QUESTION, on_risk="stop", **options)
    assert result.stopped and result.flagged and result.answer == first.build_result().answer
    assert result.threshold == risk_model.get_calibration("all").compute_risk(threshold)
    assert "90% of truthful answers" in result.reason


def compute_peaks(fitted, examples):
    return add_stop_samples(fitted, examples).risk_model.groups["all"].peak_logits


def test_the_stop_threshold_holds_for_whole_answers_where_the_threshold_does_not(detector):
    fitted = copy.replace(detector.fitted_detector, false_alarm_rate=0.2)
    peaks = compute_peaks(fitted, synthetic.examples(75, seed=5))
    assert (peaks > fitted.risk_model.get_stop_threshold("all")).mean() == pytest.approx(0.2, abs=0.1)
    assert (peaks > fitted.risk_model.get_threshold("all")).mean() > 0.35


def test_resampling_lowers_the_risk_and_scores_what_it_kept(detector):
    def generate_logit(seed, chunks):
        steps = []
        result = detector.generate(
            QUESTION,
            None,
            10,
            on_risk="resample",
            chunks=chunks,
            chunk_tokens=4,
            seed=seed,
            on_step=steps.append,
        )
        assert result.risk == pytest.approx(compute_offline_risk(detector, steps), abs=1e-4)
        return result.logit

    assert (
        np.mean([generate_logit(seed, 8) for seed in range(5)])
        < np.mean([generate_logit(seed, 1) for seed in range(5)]) - 0.5
    )
    assert generate_logit(0, 8) == generate_logit(0, 8)


def test_an_abandoned_or_failed_stream_leaves_no_hook(detector):
    before = count_hooks(detector.model)
    stream = detector.stream(QUESTION, suppress=detector.red_flags(3))
    assert len(list(itertools.islice(stream, 2))) == 2 and count_hooks(detector.model) == before
    assert torch.is_grad_enabled()

    def interrupt(resid):
        raise KeyboardInterrupt

    with detector.model.edit([("blocks.2.hook_resid_post", interrupt)]), pytest.raises(KeyboardInterrupt):
        next(stream)
    assert count_hooks(detector.model) == before


def test_suppressing_a_latent_lowers_it(detector):
    columns = detector.probes["sae"].columns
    plain = next(detector.stream(QUESTION))
    slot = int(plain.values["sae", "latents"][0].argmax())
    latent = int(columns[slot])
    suppressed = list(detector.stream(QUESTION, max_new_tokens=1, suppress=[latent]))[0]
    assert suppressed.values["sae", "latents"][0, slot] < plain.values["sae", "latents"][0, slot] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_risk": "panic"}, "Unknown on_risk"),
        ({"max_new_tokens": 600}, "too long"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"temperature": -1}, "temperature"),
        ({"suppress": [10**6]}, "no latent"),
    ],
)
def test_wrong_options_are_named(detector, options, message):
    with pytest.raises(hs.HalluscopeError, match=message):
        detector.generate(QUESTION, **options)


def test_stream_and_generate_sample_alike_by_default(detector):
    options = {"max_new_tokens": 20, "temperature": 1.5, "seed": 0}
    streamed = "".join(step.text for step in detector.stream(QUESTION, **options))
    assert detector.generate(QUESTION, **options).answer == streamed
    assert detector.generate(QUESTION, top_p=0.5, **options).answer != streamed


def test_peaks_of_easy_own_answers_are_raised_to_the_level_of_all_truthful_answers(detector):
    fitted, new = detector.fitted_detector, synthetic.examples(30, seed=5)
    calibration = fitted.risk_model.get_calibration("all")
    calibration = copy.replace(calibration, truthful_logits=calibration.truthful_logits + 50)
    state = copy.replace(
        fitted.state, risk_model=fitted.risk_model.with_group("all", calibration=calibration)
    )

    def compute_median_peak(is_generated):
        examples = hs.Examples(copy.replace(e, extra={"generated": is_generated}) for e in new)
        return np.median(compute_peaks(copy.replace(fitted, state=state), examples))

    assert compute_median_peak(True) - compute_median_peak(False) == pytest.approx(50, abs=2)
