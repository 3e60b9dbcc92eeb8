import copy
import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import synthetic
import tiny
import torch
from custom_probes import NormProbe
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import halluscope as hs
from halluscope.serialization import checkpoint

TEST = synthetic.examples(10, seed=1)


@pytest.fixture
def saved_copy(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "copy"))


@pytest.mark.parametrize("fixture_name", ["detector", "span_detector"])
def test_save_and_load_round_trip(request, fixture_name, tmp_path):
    original = request.getfixturevalue(fixture_name)
    original.save(tmp_path, include_examples=True)
    loaded = hs.Detector.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.score_many(TEST), original.score_many(TEST), atol=1e-4)
    pd.testing.assert_frame_equal(loaded.red_flags(), original.red_flags())
    pd.testing.assert_frame_equal(loaded.evaluate(TEST).table, original.evaluate(TEST).table)
    for table in ("tokens", "red_flags", "spans"):
        pd.testing.assert_frame_equal(
            *(getattr(d.score(TEST[1]), table) for d in (loaded, original)), atol=1e-4
        )
    assert (loaded.threshold, loaded.fitted_detector.risk_model.get_stop_threshold("all")) == (
        original.threshold,
        original.fitted_detector.risk_model.get_stop_threshold("all"),
    )
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".safetensors"}


def test_a_loaded_detector_requires_examples_for_a_latent(saved, model):
    loaded = hs.Detector.load(saved, model)
    latent = loaded.red_flags(1).latent[0]
    with pytest.raises(hs.HalluscopeError, match="Pass `examples`"):
        loaded.latent(latent)
    assert len(loaded.latent(latent, examples=TEST).examples())


def test_a_custom_probe_round_trips_given_its_class(model, tmp_path):
    fitted = hs.Detector(model, ["centroid", NormProbe()]).fit(synthetic.examples(20))
    fitted.save(tmp_path)
    with pytest.raises(hs.HalluscopeError, match=r"probes=\[NormProbe\]"):
        hs.Detector.load(tmp_path, model)
    loaded = hs.Detector.load(tmp_path, model, probes=[NormProbe])
    assert loaded.score_many(TEST).equals(fitted.score_many(TEST))
    assert loaded.probes["norm"].notes["sizes"][1].tolist() == [0, 1]
    assert loaded.probes["norm"].notes["nested"] == {"$tensor": "text"}
    assert loaded.identity == fitted.identity
    result = loaded.score(TEST[0])
    assert result.attribution.contribution.sum() == pytest.approx(result.logit)
    assert "norm" in next(loaded.stream("What?")).signals
    fitted.probes["norm"].function = print
    with pytest.raises(hs.HalluscopeError, match="Cannot save .*function"):
        fitted.save(tmp_path, overwrite=True)


def test_a_different_model_is_refused(saved, save_tiny_model, tmp_path):
    llama = save_tiny_model("llama")
    for other, cause in [
        (tiny.save("llama", tmp_path, seed=1), "weights differ"),
        (save_tiny_model("qwen2"), "weights differ"),
        (hs.HookedModel(llama, template="plain"), "template is 'plain'"),
        (hs.HookedModel(llama, system="Be brief."), "system prompt"),
    ]:
        with pytest.raises(hs.ModelMismatchError, match=cause):
            hs.Detector.load(saved, other)
    assert hs.Detector.load(saved, dtype="bfloat16").model.dtype == torch.bfloat16


def test_only_a_detector_is_replaced_and_only_with_overwrite(detector, span_detector, saved_copy, tmp_path):
    (tmp_path / "unrelated").mkdir()
    for path in (tmp_path / "unrelated" / "detector.json", saved_copy / "notes.txt"):
        path.write_text("{}")
    for path in (tmp_path / "unrelated", saved_copy / "notes.txt"):
        with pytest.raises(hs.HalluscopeError, match="is not a detector"):
            detector.save(path, overwrite=True)
    with pytest.raises(hs.HalluscopeError, match="overwrite"):
        span_detector.save(saved_copy)
    span_detector.save(saved_copy, overwrite=True)
    assert "window" in hs.Detector.load(saved_copy, detector.model).probes
    assert (saved_copy / "notes.txt").read_text() == "{}" and len(list(saved_copy.iterdir())) == 3


@pytest.mark.parametrize(
    "name", ["detector.json", "tensors.safetensors", "cfg.json", "sae_weights.safetensors"]
)
@pytest.mark.parametrize("damage", ["truncated", "modified", "deleted"])
def test_a_damaged_file_is_named(saved_copy, model, name, damage):
    path = next(saved_copy.rglob(name))
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(
            data[: len(data) // 2]
            if damage == "truncated"
            else data.replace(b"0.1", b"0.2").replace(b"32", b"33")
        )
    with pytest.raises(hs.CheckpointError, match=name):
        hs.Detector.load(saved_copy, model)


def test_a_newer_format_is_refused(saved_copy):
    (saved_copy / "detector.json").write_text('{"halluscope_format": 4}')
    with pytest.raises(hs.CheckpointError, match="version 4.*Upgrade"):
        hs.Detector.load(saved_copy)


def test_a_full_disk_changes_no_file(span_detector, saved_copy, tmp_path, monkeypatch):
    def raise_disk_full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", raise_disk_full)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for path in (saved_copy, tmp_path / "new"):
        with pytest.raises(hs.HalluscopeError, match="No space left"):
            span_detector.save(path, overwrite=True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def save_number(directory, number, overwrite=True):
    checkpoint.save_checkpoint(
        directory, {"number": number, "tensor": torch.full((1000,), number)}, overwrite
    )


def load_number(directory):
    _, state = checkpoint.load_checkpoint(directory)
    assert (state["tensor"] == state["number"]).all()
    return state["number"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kill_point", ["pathlib.Path.write_text", "pathlib.Path.replace", "shutil.rmtree"])
def test_a_kill_during_a_save_leaves_a_complete_checkpoint(tmp_path, monkeypatch, kill_point):
    save_number(tmp_path, 1)
    if not (child_pid := os.fork()):
        monkeypatch.setattr(kill_point, lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL))
        try:
            save_number(tmp_path, 2)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child_pid, 0)[1])
    assert load_number(tmp_path) == (2 if "rmtree" in kill_point else 1)
    save_number(tmp_path, 3)
    assert len(list(tmp_path.iterdir())) == 2


def test_concurrent_saves_and_loads_see_only_complete_checkpoints(tmp_path):
    def save_or_load(number):
        return load_number(tmp_path) if number % 2 else save_number(tmp_path, number)

    save_number(tmp_path, 0)
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(save_or_load, range(80)))[1::2]
    assert {*loaded, load_number(tmp_path)} <= set(range(0, 80, 2))
    assert len(list(tmp_path.iterdir())) == 2


def test_exactly_one_concurrent_save_without_overwrite_succeeds(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(save_number, tmp_path / "new", number, False) for number in range(4)]
    errors = [future.exception() for future in futures]
    assert errors.pop(load_number(tmp_path / "new")) is None
    assert all("holds a detector" in str(error) for error in errors)


def test_a_load_retries_if_a_save_commits_after_verification(tmp_path, monkeypatch):
    def save_then_load_file(path):
        monkeypatch.undo()
        save_number(tmp_path, 2)
        return checkpoint.load_file(path)

    save_number(tmp_path, 1)
    monkeypatch.setattr(checkpoint, "load_file", save_then_load_file)
    assert load_number(tmp_path) == 2


def test_saved_files_follow_the_umask(detector, tmp_path):
    previous_umask = os.umask(0o027)
    try:
        detector.save(tmp_path / "new")
    finally:
        os.umask(previous_umask)
    modes = {(path.is_file(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o640), (False, 0o750)}


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_a_checkpoint_has_no_training_text_unless_requested(model, tmp_path):
    train = hs.Examples(
        copy.replace(e, question=f"{e.question} quokka", answer=f"{e.answer} xylophage", context="jacaranda")
        for e in synthetic.examples(20)
    )
    detector = hs.Detector(model).fit(train)
    detector.save(tmp_path / "default")
    detector.save(tmp_path / "with_examples", include_examples=True)
    hs.Detector.load(tmp_path / "with_examples", model).save(tmp_path / "saved_again")
    for name in ("default", "saved_again"):
        content = read_all_bytes(tmp_path / name)
        assert not [word for word in (b"quokka", b"xylophage", b"jacaranda") if word in content]
        assert str(tmp_path.parent).encode() not in content  # The parent of the model's directory.
    assert b"xylophage" in read_all_bytes(tmp_path / "with_examples")
    assert detector.red_flags().examples.map(len).all()


def test_identity_changes_with_scores_or_flags_and_survives_a_round_trip(detector, saved, model):
    def compute_identity_with(**settings):
        clone = copy.copy(detector)
        for name, value in settings.items():
            setattr(clone, name, value)
        return clone.identity

    assert hs.Detector.load(saved, model).identity == detector.identity
    centroid = detector.probes["centroid"].copy()
    centroid.truthful[0] += 1
    identities = [
        detector.identity,
        compute_identity_with(false_alarm_rate=0.2),
        compute_identity_with(base_rate=0.2),
        compute_identity_with(
            _state=copy.replace(detector._state, probes=detector.probes | {"centroid": centroid})
        ),
        copy.copy(detector).calibrate(TEST).identity,
        hs.Detector.load(saved, dtype="bfloat16").identity,
    ]
    assert len(set(identities)) == len(identities)


def test_loading_uses_the_saved_layers_and_not_the_current_defaults(span_detector, tmp_path, monkeypatch):
    span_detector.save(tmp_path)
    expected = span_detector.score_many(TEST)
    monkeypatch.setattr("halluscope.detector.training.select_ood_layer", lambda model: 0)
    monkeypatch.setattr("halluscope.probes.window.get_middle_layers", lambda model: [0])
    monkeypatch.setattr(hs.CentroidProbe, "_select_layers", lambda probe, model: [0])
    monkeypatch.setattr(hs.LinearProbe, "_select_band_layers", lambda probe, model: [0])
    pd.testing.assert_frame_equal(hs.Detector.load(tmp_path, span_detector.model).score_many(TEST), expected)


def test_red_flags_load_without_the_model_libraries(detector, saved):
    program = (
        "import sys; from halluscope.detector.persistence import load_red_flags;"
        "print(load_red_flags(sys.argv[1], 3, 'hallucinated', 'effect').latent.tolist(),"
        "{'sae_lens', 'transformer_lens'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", program, saved], text=True)
    assert output.strip() == f"{detector.red_flags(3).latent.tolist()} set()"


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_model_that_changed_after_the_fit_is_refused_until_it_is_restored(
    save_tiny_model, tmp_path, change
):
    source = AutoModelForCausalLM.from_pretrained(save_tiny_model("llama"))
    if change == "adapter":
        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        source = get_peft_model(source, config, adapter_name="first")
        source.add_adapter("second", config)
    weight = source.get_input_embeddings().weight
    original = weight.detach().clone()

    @torch.no_grad()
    def set_changed(is_changed):
        if change == "adapter":
            source.set_adapter("second" if is_changed else "first")
        else:
            weight.copy_(original * 1.1 if is_changed else original)

    fitted = hs.Detector(source, ["likelihood"]).fit(synthetic.examples(10))
    expected = fitted.score_many(TEST)
    set_changed(True)
    for call in (
        lambda: fitted.score(TEST[0]),
        lambda: fitted.score_many(TEST, errors="record"),
        lambda: fitted.generate("What?"),
        lambda: fitted.save(tmp_path),
    ):
        with pytest.raises(hs.ModelMismatchError, match="has changed since"):
            call()
    set_changed(False)
    assert fitted.score_many(TEST).equals(expected)
    if change == "weights":  # Another dtype is no other model, as in `load`.
        source.to(torch.bfloat16)
        assert list(fitted.score_many(TEST).risk) == pytest.approx(list(expected.risk), abs=0.1)


def test_save_runs_no_forward_pass(model, tmp_path, monkeypatch):
    fitted = hs.Detector(model, ["likelihood"]).fit(synthetic.examples(10))
    monkeypatch.setattr(type(model.backend), "run", None)
    fitted.save(tmp_path)
    with pytest.raises(TypeError):
        fitted.score(TEST[0])
