import pytest
import transformer_lens

import halluscope as hs

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(
        not transformer_lens.__dict__.get("HookedTransformer"), reason="needs TransformerLens 3"
    ),
]


def test_a_detector_fits_saves_and_generates_on_a_hooked_transformer(tmp_path):
    lens = transformer_lens.HookedTransformer.from_pretrained("pythia-70m-deduped", device="cpu")
    train, test = hs.load_examples("starter")[-200:].split(0.4)
    probes = [
        "centroid",
        "lookback",
        "sae",
        "linear",
        "likelihood",
        hs.SteeringProbe([3], [5.0], max_steps=2),
    ]
    detector = hs.Detector(lens, probes).fit(train)
    assert detector.evaluate(test).table.auroc["risk"] > 0.8
    written = detector.generate(test[0].question, test[0].context, max_new_tokens=3)
    assert written.risk == pytest.approx(detector.score(written.example).risk, abs=1e-2)
    detector.save(tmp_path)
    assert hs.Detector.load(tmp_path, lens).score(test[0]).risk == detector.score(test[0]).risk
    with pytest.raises(hs.HalluscopeError, match="raw, not processed"):
        hs.Detector.load(tmp_path)
