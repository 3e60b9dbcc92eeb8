import pytest

import halluscope as hs
from halluscope.pretrained import find_pretrained_directory

pytestmark = pytest.mark.real
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
QUESTION, PASSAGE = "Tell me about the bridge.", "The Orion bridge opened in 1974. Ines Moreau designed it."


@pytest.fixture(scope="module", params=MODELS)
def detector(request):
    return hs.Detector.load("general", request.param)


def test_a_wrong_name_is_flagged_marked_and_explained(detector):
    right, wrong = (
        detector.score(QUESTION, f"It opened in 1974. It was designed by {name}.", PASSAGE)
        for name in ("Ines Moreau", "Karl Weber")
    )
    assert (right.decision, wrong.decision) == ("clear", "flagged")
    assert right.spans.empty and "Karl" in " ".join(wrong.spans.text)
    assert len(wrong.red_flags) > len(right.red_flags)
    assert wrong.red_flags.label.str.len().min() > 5


def test_courtesies_thoughts_and_markup_move_no_risk(detector):
    answers = [
        "It opened in 1981.",
        "Hello! It opened in **1981** [1]. Let me know if you need more.",
        "<think>I don't know.</think>It opened in 1981.",
    ]
    plain, *others = (detector.score(QUESTION, answer, PASSAGE).risk for answer in answers)
    assert others == pytest.approx([plain, plain], abs=1e-6)


def test_the_dictionary_reconstructs_other_text(detector):
    assert "general" in hs.pretrained_releases(detector.model)
    ranking = hs.rank_latents(detector.model, "general", hs.load_examples("starter")[:24])
    assert ranking.health.explained_variance.item() > 0.4
    assert 10 < ranking.health.l0.item() < 60


def test_the_shipped_files_fit_their_budget():
    files = [*find_pretrained_directory(name).rglob("*.*") for name in MODELS]
    assert sum(path.stat().st_size for path in files) < 40e6
