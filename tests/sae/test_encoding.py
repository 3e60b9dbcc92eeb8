from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import synthetic
import torch
from sae_helpers import TRAIN, create_identity_sae, create_random_sae, read_hook
from sae_lens import SAE
from sklearn.metrics import r2_score

import halluscope as hs
from halluscope.model import Features
from halluscope.sae import load_dictionaries
from halluscope.sae.encoding import encode_features
from halluscope.sae.training import train_jumprelu_sae


def test_a_trained_dictionary_reconstructs_new_text_and_opens_in_sae_lens(model, tmp_path):
    text = ["Some more text about a river. " * 30]
    dictionary = hs.train_sae(model, TRAIN, text=text, steps=200, out=tmp_path / "sae")
    sae = SAE.load_from_disk(tmp_path / "sae")
    x = torch.cat([read_hook(model, e, sae.cfg.metadata.hook_name) for e in synthetic.examples(3, seed=1)])
    assert 1 - (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum() > 0.6
    assert torch.allclose(sae.encode(x), dictionary.encode(x))
    with pytest.raises(hs.HalluscopeError, match="not empty"):
        hs.train_sae(model, TRAIN, out=tmp_path)
    assert hs.train_sae(model, [{"question": "a", "answer": "the city"}], layer=-1, steps=1).site[1] == 3


def test_high_norm_tokens_dominate_neither_training_nor_ranking(model):
    def add_sinks(resid):
        return torch.where(resid[..., :1] > resid[..., 0].quantile(0.98), 1000 * resid, resid)

    with model.edit([("blocks.1.hook_resid_post", add_sinks)]):
        dictionary = hs.train_sae(model, TRAIN, layer=1, steps=200)
        feature = hs.Feature(dictionary.signal, None)
        features = model.extract(TRAIN, [feature])
    activations, health = encode_features([dictionary], features)
    norms = features[feature][:, 0].norm(dim=-1)
    outliers = np.flatnonzero(norms > 100 * norms.median())
    assert len(outliers) and activations.tokens[outliers].nnz == 0 and health.explained_variance[0] > 0.6


def test_encoding_in_small_blocks_equals_encoding_in_one_batch(model, monkeypatch):
    sae = create_identity_sae("blocks.1.hook_resid_post")
    sae.W_dec.data[::3] = 0
    (dictionary,) = load_dictionaries(sae, model)
    feature = hs.Feature(dictionary.signal, None)
    features = model.extract(TRAIN, [feature])
    monkeypatch.setattr("halluscope.sae.encoding._BLOCK_TOKENS", 100)
    monkeypatch.setattr("halluscope.sae.encoding._MAX_DENSE_CELLS", 64 * 30)
    activations, health = encode_features([dictionary], features)
    x = features[feature][:, 0]
    np.testing.assert_allclose(activations.tokens.toarray(), sae.encode(x).detach(), atol=1e-5)
    expected = r2_score(x, sae(x).detach(), multioutput="variance_weighted")
    assert expected < 0.9 and health.explained_variance[0] == pytest.approx(expected, abs=1e-4)


def test_a_normalizing_dictionary_is_ablated_in_the_models_own_scale(model):
    (dictionary,) = load_dictionaries(
        create_identity_sae("blocks.1.hook_resid_post", normalize_activations="constant_norm_rescale"), model
    )
    x = torch.rand(1, 5, 32) * torch.arange(1.0, 6)[:, None]
    assert torch.allclose(dictionary.build_scaling_hook([4], 0)[1](x), x * (1 - torch.eye(32)[4]), atol=1e-5)


@pytest.mark.parametrize("normalization", ["layer_norm", "constant_norm_rescale"])
def test_an_encode_in_another_thread_cannot_replace_the_normalization_state(model, normalization):
    sae = create_identity_sae("blocks.1.hook_resid_post", normalize_activations=normalization)
    (dictionary,) = load_dictionaries(sae, model)
    inputs = torch.randn(1, 5, 32, generator=torch.Generator().manual_seed(0))
    _, hook = dictionary.build_scaling_hook([4], 0)
    expected = hook(inputs), dictionary.reconstruct(inputs[0])[1]
    with ThreadPoolExecutor(1) as executor:

        def encode_concurrently(*_):  # runs inside `decode`, before the normalization is undone
            wait([executor.submit(dictionary.encode, 100 * inputs)], timeout=0.05)

        dictionary.sae.hook_sae_recons.register_forward_hook(encode_concurrently)
        torch.testing.assert_close((hook(inputs), dictionary.reconstruct(inputs[0])[1]), expected)


def test_training_and_loading_never_use_the_global_generators(model, monkeypatch):
    sae, state = create_identity_sae("blocks.1.hook_resid_post"), torch.get_rng_state()
    for name in ("manual_seed", "set_rng_state", "cuda.manual_seed_all"):
        monkeypatch.setattr(f"torch.{name}", lambda *_, name=name: pytest.fail(f"torch.{name} was called"))
    load_dictionaries(sae, model)
    weights = [hs.train_sae(model, TRAIN, layer=1, steps=2, seed=seed).sae.W_dec for seed in (0, 0, 1)]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


def test_saved_metadata_has_no_absolute_path_and_files_follow_the_umask(model, tmp_path):
    metadata = {"dataset_path": "/home/user/corpus", "extra": {"cache": [r"C:\Users\user\cache"]}}
    (loaded,) = load_dictionaries(create_identity_sae("blocks.1.hook_resid_post", metadata=metadata), model)
    loaded.save(tmp_path / "loaded")
    hs.train_sae(model, TRAIN, layer=1, steps=1, out=tmp_path / "trained")
    configs = "".join(path.read_text() for path in tmp_path.glob("*/cfg.json"))
    assert "corpus" in configs and "user" not in configs and "/" not in configs
    assert len({path.stat().st_mode for path in tmp_path.glob("*/*")}) == 1


@pytest.mark.parametrize("options", [{"latents": 0}, {"k": 1.5}, {"steps": 0}, {"k": 9, "latents": 8}])
def test_an_invalid_training_parameter_is_named_in_the_error(model, options):
    with pytest.raises(hs.HalluscopeError, match=f"^{next(iter(options))} must be"):
        hs.train_sae(model, TRAIN, layer=1, **options)


def test_the_sparse_jumprelu_path_equals_dense_encoding(model):
    sae = create_random_sae("jumprelu", normalize_activations="layer_norm")
    dictionary = replace(load_dictionaries(sae, model)[0], max_norm=20.0)
    inputs = torch.randn(9, 32, generator=torch.Generator().manual_seed(0))
    inputs[3] *= 100
    codes, reconstruction = dictionary.reconstruct(inputs)
    torch.testing.assert_close(codes.to_dense(), dictionary.encode(inputs))
    assert (sae.threshold < 0).any() and sae.encode(inputs)[3].any() and not codes.to_dense()[3].any()
    torch.testing.assert_close(reconstruction[:3], sae(inputs[:3]))


@pytest.mark.parametrize("normalization", ["none", "layer_norm"])
def test_encoding_some_jumprelu_columns_equals_encoding_all(model, normalization):
    sae = create_random_sae("jumprelu", normalize_activations=normalization)
    dictionary, columns = replace(load_dictionaries(sae, model)[0], max_norm=20.0), torch.tensor([2, 9, 40])
    inputs = torch.randn(30, 32, generator=torch.Generator().manual_seed(0))
    inputs[3] *= 100
    torch.testing.assert_close(
        dictionary.encode_columns(inputs, columns), dictionary.encode(inputs)[:, columns]
    )


def test_training_recovers_planted_directions_from_units_of_any_scale():
    generator = torch.Generator().manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(12, 24, generator=generator))
    scales, offsets = torch.logspace(0, 2, 24), 50 * torch.randn(24, generator=generator)

    def sample_batch():
        codes = (torch.rand(256, 12, generator=generator) < 0.15) * (
            1 + torch.rand(256, 12, generator=generator)
        )
        return (codes @ directions) * scales + offsets

    with torch.inference_mode():
        sae = train_jumprelu_sae(
            iter(sample_batch, None), latent_count=32, k=2, steps=400, learning_rate=0.01
        )
    inputs = sample_batch()
    assert sae.cfg.architecture() == "jumprelu"
    assert (sae.encode(inputs) > 0).sum(1).float().mean() == pytest.approx(2, abs=0.3)
    assert r2_score(inputs, sae(inputs), multioutput="raw_values").min() > 0.8
    cosines = directions @ torch.nn.functional.normalize(sae.W_dec / scales).T
    assert cosines.amax(1).median() > 0.9
    with pytest.raises(hs.HalluscopeError, match="steps=3 batches, got 1"):
        train_jumprelu_sae([inputs], latent_count=32, k=2, steps=3)


def test_training_streams_from_disk_in_bounded_buffers(model, monkeypatch):
    monkeypatch.setattr("halluscope.sae.training._BUFFER_TOKENS", 300)
    expected = hs.train_sae(model, TRAIN, layer=1, steps=5).sae.W_dec
    monkeypatch.setattr("halluscope.probes.dictionaries._MAX_MEMORY_BYTES", 2**17)
    reads, read_features = [], Features.__getitem__

    def record_read(features, feature):
        is_on_disk = all(isinstance(shard.source, Path) for (shard, _), *_ in features.locations)
        reads.append((features.lengths.sum(), is_on_disk))
        return read_features(features, feature)

    monkeypatch.setattr(Features, "__getitem__", record_read)
    torch.testing.assert_close(
        hs.train_sae(model, TRAIN, layer=1, steps=5).sae.W_dec, expected, atol=1e-3, rtol=0
    )
    assert len(reads) > 5 and all(token_count < 500 and is_on_disk for token_count, is_on_disk in reads)
