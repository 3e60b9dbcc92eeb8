"""Features are computed once, and never served for another model or text."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model.reference import EXAMPLES, compute_error, make_token_feature

from halluscope import Example, HalluscopeError, HookedModel
from halluscope.model import Feature, Max, Mean, Signal
from halluscope.model.engine import cache
from halluscope.model.engine import features as extraction
from halluscope.model.engine.features import RESID_MEAN
from halluscope.model.weights import compute_checksum


@pytest.fixture
def small_shards(monkeypatch):
    """A shard for each text."""
    monkeypatch.setattr(extraction, "get_default_budget", lambda *args: 1)
    monkeypatch.setattr(extraction, "_SHARD_TOKENS", 1)


@pytest.fixture
def text_counts(monkeypatch):
    """How many texts each traversal was given."""
    counts, traverse = [], extraction.traverse
    monkeypatch.setattr(
        extraction,
        "traverse",
        lambda sessions, texts, *args: counts.append(len(texts)) or traverse(sessions, texts, *args),
    )
    return counts


@pytest.fixture(params=["memory", "disk"])
def cached(request, save_tiny_model, tmp_path):
    return HookedModel(
        save_tiny_model("llama"), device="cpu", cache=tmp_path if request.param == "disk" else None
    )


def list_shards(directory):
    return sorted(directory.glob("*/*.safetensors"))


def test_a_second_extraction_runs_no_forward_pass(cached, record_passes):
    first = cached.extract(EXAMPLES)
    with record_passes() as shapes:
        again = cached.extract(EXAMPLES[::-1])
        one_layer = Feature(Signal("resid_post", [2]), Mean())
        assert torch.equal(cached.extract(EXAMPLES, [one_layer])[one_layer], first.resid_mean[:, [2]])
    assert shapes == []
    assert torch.equal(again.resid_mean.flip(0), first.resid_mean)


def test_only_new_texts_and_new_features_are_computed(cached, text_counts, model, small_shards):
    requested = [make_token_feature("z", [0, 2]), Feature(Signal("mlp_out"), Max())]
    cached.extract(EXAMPLES[:3], [make_token_feature("z", [0])])
    cached.extract(EXAMPLES[2:5], requested)
    pieced = cached.extract(EXAMPLES, requested)
    assert text_counts == [3, 3, 4]
    whole = model.extract(EXAMPLES, requested, keep=False)
    assert max(compute_error(pieced[feature], whole[feature]) for feature in requested) < 1e-4


def test_a_new_transform_reuses_the_stored_tokens(cached, text_counts):
    plus, minus = (Feature(Signal("resid_post", [1]), Mean(), f) for f in (torch.positive, torch.neg))
    assert torch.equal(cached.extract(EXAMPLES, [plus])[plus], -cached.extract(EXAMPLES, [minus])[minus])
    assert len(text_counts) == 1


def test_changing_a_returned_tensor_does_not_change_the_cache(cached):
    expected = cached.extract(EXAMPLES).resid_mean.clone()
    cached.extract(EXAMPLES).resid_mean.zero_()
    assert torch.equal(cached.extract(EXAMPLES).resid_mean, expected)


def test_keep_false_and_forget_compute_again_and_nothing_is_written_unasked(
    fresh_model, text_counts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fresh_model.extract(EXAMPLES, keep=False, cache=tmp_path)
    fresh_model.extract(EXAMPLES)
    fresh_model.extract(EXAMPLES, keep=False)
    fresh_model.forget()
    fresh_model.extract(EXAMPLES)
    assert text_counts == [7] * 4
    assert list(tmp_path.iterdir()) == []


def test_memory_past_its_limit_drops_the_oldest_features(fresh_model, text_counts, small_shards, monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_LIMIT", 2 * 4 * tiny.N_LAYERS * (tiny.D_MODEL + tiny.N_HEADS))
    first = fresh_model.extract(EXAMPLES)
    assert compute_error(fresh_model.extract(EXAMPLES).resid_mean, first.resid_mean) < 1e-4
    assert text_counts == [7, 5]


def test_a_copy_of_the_model_in_another_directory_reuses_the_cache(
    fresh_model, save_tiny_model, text_counts, tmp_path
):
    first = fresh_model.extract(EXAMPLES, cache=tmp_path / "cache")
    copy = HookedModel(shutil.copytree(save_tiny_model("llama"), tmp_path / "copy"))
    assert torch.equal(copy.extract(EXAMPLES, cache=tmp_path / "cache").pooled, first.pooled)
    assert text_counts == [7]


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ({"seed": 1}, {}),
        ({"rms_norm_eps": 0.1}, {}),
        ({}, {"dtype": "bfloat16"}),
        ({}, {"template": "plain"}),
        ({}, {"system": "Be brief."}),
    ],
    ids=["weights", "configuration", "dtype", "template", "system"],
)
def test_a_changed_model_in_the_same_directory_never_gets_stale_features(tmp_path, saved, options):
    directory = tmp_path / "cache"
    old = HookedModel(tiny.save("llama", tmp_path / "model"), cache=directory).extract(EXAMPLES).pooled
    changed = HookedModel(tiny.save("llama", tmp_path / "model", **saved), cache=directory, **options)
    new = changed.extract(EXAMPLES).pooled
    assert torch.equal(new, changed.extract(EXAMPLES, keep=False).pooled)
    assert not torch.equal(new, old)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight[3, 5].add_(1.0),
        lambda weight: weight[:, 1].neg_(),
        lambda weight: weight[:2].neg_(),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: weight.copy_(weight.roll(8, dims=1)),
    ],
    ids=["one weight", "negated column", "negated rows", "reordered rows", "reordered heads"],
)
def test_weights_that_are_edited_in_place_never_get_stale_features(fresh_model, edit):
    old = fresh_model.extract(EXAMPLES).pooled
    edit(fresh_model.backend.hf_model.model.layers[0].self_attn.o_proj.weight.data)
    assert compute_error(fresh_model.extract(EXAMPLES).pooled, old) > 1e-3


def test_a_changed_buffer_never_gets_stale_features(fresh_model):
    before = fresh_model.extract(EXAMPLES).pooled
    fresh_model.lens.original_model.model.rotary_emb.inv_freq.mul_(2)
    assert compute_error(fresh_model.extract(EXAMPLES).pooled, before) > 1e-3


def test_an_edit_to_a_weight_that_only_the_lens_has_is_obeyed(save_tiny_model):
    model = HookedModel(save_tiny_model("gpt_neox"))
    before = model.extract(EXAMPLES).pooled
    model.lens.blocks[0].attn.q.weight.data.neg_()
    after = model.extract(EXAMPLES).pooled
    assert compute_error(after, before) > 1e-3
    view = model.inspect(EXAMPLES[1])
    assert compute_error(after[1], view.resid_post[:, view.tokens.answer_start :].mean(1).flatten()) < 1e-4


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(
    indices=st.sets(st.integers(0, 63), min_size=1, max_size=8),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_negating_any_values_changes_the_checksum(indices, dtype):
    values = torch.randn(65, generator=torch.Generator().manual_seed(0)).to(dtype)[1:]
    changed = values.clone()
    assert compute_checksum(changed) == compute_checksum(values)
    changed[list(indices)] *= -1
    assert compute_checksum(changed) != compute_checksum(values)


def test_cache_files_follow_the_umask(fresh_model, tmp_path):
    fresh_model.extract(EXAMPLES, cache=tmp_path)
    (tmp_path / "control").touch()
    assert {path.stat().st_mode for path in list_shards(tmp_path)} == {(tmp_path / "control").stat().st_mode}


def test_the_same_ids_with_another_answer_boundary_are_another_text(save_tiny_model, tmp_path):
    one, other = (
        HookedModel(save_tiny_model("llama"), template=template, cache=tmp_path).extract(
            [Example("Who?", answer)]
        )
        for template, answer in [("{question}\nA:", "The city"), ("{question}\nA: The", "city")]
    )
    assert torch.equal(one.tokens[0].ids, other.tokens[0].ids)
    assert compute_error(one.pooled, other.pooled) > 0.01


@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_half_written_shard_is_computed_again(fresh_model, text_counts, small_shards, tmp_path, share):
    expected = fresh_model.extract(EXAMPLES, cache=tmp_path).pooled
    content = list_shards(tmp_path)[0].read_bytes()
    list_shards(tmp_path)[0].write_bytes(content[: int(share * len(content))])
    assert compute_error(fresh_model.extract(EXAMPLES, cache=tmp_path).pooled, expected) < 1e-4
    assert text_counts == [7, 1]


CRASHING_SCRIPT = """
import os, sys
from model.reference import EXAMPLES
from halluscope import HookedModel
from halluscope.model.engine import features as extraction

extraction._SHARD_TOKENS, synced = 1, []

def truncate_and_exit(descriptor):
    synced.append(descriptor)
    if len(synced) == 4:
        os.ftruncate(descriptor, 100)
        os._exit(9)

os.fsync = truncate_and_exit
HookedModel(sys.argv[1], cache=sys.argv[2], batch_tokens=1).extract(EXAMPLES)
"""


def test_a_process_that_dies_while_writing_is_resumed(fresh_model, save_tiny_model, text_counts, tmp_path):
    command = [sys.executable, "-c", CRASHING_SCRIPT, save_tiny_model("llama"), tmp_path]
    assert subprocess.run(command, cwd=Path(tiny.__file__).parent).returncode == 9
    resumed = fresh_model.extract(EXAMPLES, cache=tmp_path)
    assert text_counts == [4]
    assert compute_error(resumed.pooled, fresh_model.extract(EXAMPLES, keep=False).pooled) < 1e-4


def test_a_full_disk_is_reported_and_what_was_written_is_kept(
    fresh_model, text_counts, small_shards, tmp_path, monkeypatch
):
    save = cache.save

    def save_until_full(tensors):
        if len(list_shards(tmp_path)) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return save(tensors)

    monkeypatch.setattr(cache, "save", save_until_full)
    with pytest.raises(HalluscopeError, match="Could not write to the cache.*No space left"):
        fresh_model.extract(EXAMPLES, cache=tmp_path)
    assert sorted(tmp_path.glob("*/*")) == list_shards(tmp_path)
    monkeypatch.setattr(cache, "save", save)
    fresh_model.extract(EXAMPLES, cache=tmp_path)
    assert text_counts == [7, 5]


def test_a_file_is_not_a_cache_directory(fresh_model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HalluscopeError, match="Could not write to the cache"):
        fresh_model.extract(EXAMPLES, cache=tmp_path / "file")


def test_a_deleted_cache_is_reported_to_its_readers_and_then_rebuilt(fresh_model, text_counts, tmp_path):
    before = fresh_model.extract(EXAMPLES, cache=tmp_path / "cache")
    expected = before.lookback
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(HalluscopeError, match="Extract .* again"):
        before[RESID_MEAN]
    assert torch.equal(fresh_model.extract(EXAMPLES, cache=tmp_path / "cache").lookback, expected)
    assert text_counts == [7, 7]


def test_features_in_a_relative_cache_survive_a_change_of_directory(fresh_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read = fresh_model.extract(EXAMPLES, cache="cache")
    monkeypatch.chdir(tmp_path / "cache")
    assert torch.equal(read.pooled, fresh_model.extract(EXAMPLES, keep=False).pooled)


def test_a_shard_holds_the_bytes_of_its_features_and_little_else(fresh_model, tmp_path):
    feature = make_token_feature("resid_post")
    read = fresh_model.extract(EXAMPLES[:5], [feature], cache=tmp_path)
    assert 1 < sum(path.stat().st_size for path in list_shards(tmp_path)) / read[feature].nbytes < 1.1
