import copy
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import synthetic
import torch
from transformers import AutoModelForCausalLM

import halluscope as hs
from halluscope.probes.mlp import SPAN_KINDS
from halluscope.serialization.hub import locate_checkpoint

TEST, PASSAGE = synthetic.examples(10, seed=1), "The river is long. The city is old."


@pytest.fixture
def general(shipped, model):
    return hs.Detector.load("general", model)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """A client whose repositories are directories. No test reaches the Hub."""
    api, root = create_autospec(huggingface_hub.HfApi, instance=True), tmp_path / "hub"

    def download_snapshot(repo_id, allow_patterns):
        if not (root / repo_id).exists():
            raise FileNotFoundError(repo_id)
        return str(root / repo_id)

    api.create_repo.side_effect = lambda repo_id, **_: SimpleNamespace(repo_id=repo_id)
    api.upload_folder.side_effect = lambda repo_id, folder_path, **_: shutil.copytree(
        folder_path, root / repo_id
    )
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.chdir(tmp_path)
    return api


def test_the_model_selects_the_general_detector(shipped, pretrained_root, model, monkeypatch):
    expected = pretrained_root / Path(model.name).name
    Path("general").mkdir()  # It is no detector, so it does not hide the name.
    for source in (model, model.name, AutoModelForCausalLM.from_pretrained(model.name)):
        assert locate_checkpoint("general", source) == expected
    monkeypatch.setattr("halluscope.serialization.hub.DEFAULT_MODEL", model.name)
    assert locate_checkpoint("general") == expected
    with pytest.raises(hs.InputError, match=r"shipped for me/other.*fit\(\)"):
        hs.Detector.load("general", "me/other")


def test_the_general_detector_supports_the_whole_interface(general, tmp_path):
    result = general.score("What is it?", f"the {synthetic.TELL} city", PASSAGE)
    assert result.attribution.contribution.sum() == pytest.approx(result.logit, abs=1e-5)
    assert "mlp" in result._repr_html_() and "mlp" in general._repr_html_()
    assert (
        result.plot() and result.plot_waterfall("layer") and result.plot_latents() and result.plot_attention()
    )
    assert "Against the baselines" in general.report(TEST, tmp_path / "report.html").read_text()
    assert general.explore(TEST).result.answer == TEST[0].answer
    steps = list(general.stream("Who?", max_new_tokens=4))
    expected = general.score("Who?", "".join(step.text for step in steps)).risk
    assert steps[-1].risk == pytest.approx(expected, abs=1e-4)
    assert copy.copy(general).calibrate(TEST).threshold != general.threshold
    refitted = copy.copy(general).fit(TEST)
    assert list(refitted.probes) == ["mlp", "sae"]
    assert all(
        map(torch.equal, *(d.probes["mlp"].weights.values() for d in (general, refitted)), strict=True)
    )


def test_spans_follow_the_decision_and_have_a_kind_only_with_a_passage(general):
    answer = "The river costs $1,450.50, I don't doubt."
    assert general.set_threshold(1 - 1e-9).score("Who?", answer, PASSAGE).spans.empty
    general.set_threshold(1e-9)
    result = general.score("Who?", answer, PASSAGE)
    assert len(result.spans) >= 1  # No token reaches the probe's own threshold.
    assert pickle.loads(pickle.dumps(result)).spans.equals(result.spans)
    displayed = result.build_display_tokens()
    assert "".join(displayed.token) == answer
    assert "".join(displayed.token[displayed.marked]) == "".join(result.spans.text)
    kind_risks = general.probes["mlp"].compute_kind_risks({"outputs": result.values["mlp", "outputs"]})
    assert list(result.spans_at(0).kind) == [SPAN_KINDS[kind_risks[:-1].sum(0).argmax()]]
    assert general.score("Who?", answer).spans.kind.isna().tolist()[:1] == [True]


def test_a_pushed_detector_loads_by_its_id_and_has_nothing_private(detector, model, hub, tmp_path):
    detector.push_to_hub("me/detector")
    assert hub.create_repo.call_args.kwargs["private"]
    assert hs.Detector.load("me/detector", model).score_many(TEST).equals(detector.score_many(TEST))
    uploaded = b"".join(path.read_bytes() for path in (tmp_path / "hub").rglob("*") if path.is_file())
    private = [Path(model.name).parent.name, *(e.question for e in synthetic.examples(60))]
    assert not [text for text in private if text.encode() in uploaded]
    assert 'load("me/detector", model=model)' in (tmp_path / "hub/me/detector/README.md").read_text()
    with pytest.raises(hs.InputError, match="Pass it as model="):
        hs.Detector.load("me/detector")


def test_a_public_repository_requires_consent(detector, hub):
    hub.repo_info.return_value.private = False
    with pytest.raises(hs.InputError, match="private=False"):
        detector.push_to_hub("me/detector")
    hub.upload_folder.assert_not_called()
    detector.push_to_hub("me/detector", private=False)
    hub.upload_folder.assert_called_once()


def test_local_paths_precede_hub_ids(tmp_path):
    for directory in ("runs/detector", "hub/runs/detector", "hub/runs/detectr"):
        (tmp_path / directory).mkdir(parents=True)
    assert locate_checkpoint("runs/detector") == Path("runs/detector")
    for source, message in {"runs/detectr": "no detector.json", "rns/detector": "no such directory"}.items():
        with pytest.raises(hs.CheckpointError, match=message):
            hs.Detector.load(source)
