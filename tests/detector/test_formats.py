"""Committed checkpoints of every format reproduce their recorded results."""

import copy
import json
from pathlib import Path

import pytest
import synthetic
from custom_probes import NormProbe, TaggedLinearProbe

import halluscope as hs
from halluscope.detector.persistence import load_red_flags

ROOT = Path(__file__).parent
CUSTOM_CLASSES = [NormProbe, TaggedLinearProbe]


@pytest.fixture(scope="module")
def fixture_model():
    return hs.HookedModel(ROOT / "format_1" / "model", dtype="float32", device="cpu")


@pytest.fixture
def load_fixture(fixture_model):
    return lambda name: hs.Detector.load(ROOT / name / "detector", fixture_model, probes=CUSTOM_CLASSES)


def read_expected(name):
    return json.loads((ROOT / name / "expected.json").read_text())


@pytest.mark.parametrize("name", ["format_1", "format_1_custom", "format_2"])
def test_a_fixture_reproduces_its_results_also_when_saved_again(load_fixture, name, tmp_path):
    original, expected = load_fixture(name), read_expected(name)
    original.save(tmp_path)
    for detector in (original, hs.Detector.load(tmp_path, original.model, probes=CUSTOM_CLASSES)):
        assert list(detector.probes) == list(expected["answers"][0]["signals"])
        for row in expected["answers"]:
            result = detector.score(row["question"], row["answer"], row["context"])
            assert (result.risk, result.novelty) == pytest.approx((row["risk"], row["novelty"]), abs=1e-3)
            assert result.flagged == (row["risk"] > expected["threshold"])
            assert result.signals == pytest.approx(row["signals"], abs=2e-3)
            assert result.tokens.risk.tolist() == pytest.approx(row["tokens"], abs=1e-3)
        assert detector.threshold == pytest.approx(expected["threshold"])
        if "alarm" in expected:
            assert detector.fitted_detector.risk_model.get_stop_threshold("all") == pytest.approx(
                expected["alarm"]
            )
        if "red_flags" in expected:
            assert detector.red_flags(5).latent.tolist() == expected["red_flags"]


@pytest.mark.parametrize("name", ["format_1_custom", "format_2"])
def test_custom_probes_keep_their_public_attributes(load_fixture, name):
    probes = load_fixture(name).probes
    assert probes["tagged"].tag == "custom" and probes["norm"].notes["nested"] == {"$tensor": "text"}


def test_format_1_keeps_its_examples(load_fixture):
    for red_flags in (
        load_fixture("format_1").red_flags(5),
        load_red_flags(ROOT / "format_1" / "detector", 5, "hallucinated", "effect"),
    ):
        assert red_flags.latent.tolist() == read_expected("format_1")["red_flags"]
        assert all(
            examples and examples[0]["question"].startswith("What is") for examples in red_flags.examples
        )


def test_format_1_question_hashes_exclude_training_questions(load_fixture, tmp_path):
    original = load_fixture("format_1_custom")
    original.save(tmp_path)
    train, test = synthetic.examples(11, spans=True), synthetic.examples(6, seed=1)
    padded = hs.Examples(copy.replace(example, question=f"{example.question} ") for example in train)
    for detector in (original, hs.Detector.load(tmp_path, original.model, probes=CUSTOM_CLASSES)):
        assert detector.evaluate(train + padded + test).examples == test


def test_a_format_1_detector_can_be_recalibrated_and_refitted(load_fixture):
    detector, examples = load_fixture("format_1"), synthetic.examples(20, seed=2, spans=True)
    flagged = detector.calibrate(examples).score_many(examples).flagged
    assert flagged[examples.labels == 0].sum() == 7  # ⌊0.2 × 41⌋ − 1 exceed the conformal threshold.
    assert detector.fit(examples).evaluate(examples).on_training
