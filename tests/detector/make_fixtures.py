"""Writes a checkpoint fixture on the model in `format_1/model`, with the results that it must reproduce.

    PYTHONPATH=.:tests python tests/detector/make_fixtures.py format_2

`format_1_custom` is written the same way, with a checkout of release 0.1.0 first on PYTHONPATH.
"""

import json
import shutil
import sys
from pathlib import Path

import synthetic
from custom_probes import NormProbe, TaggedLinearProbe

import halluscope as hs

ROOT = Path(__file__).parent


def write_fixture(name):
    directory, model = ROOT / name, hs.HookedModel(ROOT / "format_1" / "model", dtype="float32", device="cpu")
    model.name = "tiny-llama"
    train, probes, options = synthetic.examples(11, spans=True), [NormProbe(), TaggedLinearProbe()], {}
    if name == "format_2":
        options = {"sae": hs.train_sae(model, train, latents=32, k=4, steps=50), "force_sae": True}
        probes = ["centroid", "lookback", "sae", "linear", "likelihood", "window", *probes]
        probes.append(hs.SteeringProbe([1], [5.0], max_steps=6))
    detector = hs.Detector(model, probes, false_alarm_rate=0.2, base_rate=0.3, **options).fit(train)
    shutil.rmtree(directory, ignore_errors=True)
    detector.save(directory / "detector")
    answers = [
        {
            **{key: getattr(result, key) for key in ("question", "answer", "context", "risk", "novelty")},
            "flagged": bool(result.flagged),
            "signals": result.signals,
            "tokens": result.tokens.risk.tolist(),
        }
        for result in detector.results(synthetic.examples(1, seed=1))
    ]
    expected = {"answers": answers, "threshold": detector.threshold}
    if "sae" in detector.probes:
        expected["red_flags"] = detector.red_flags(5).latent.tolist()
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixture(sys.argv[1])
