import json
import re
import warnings

import numpy as np
import pytest
import torch
from sae_helpers import TRAIN, create_identity_sae, create_random_sae, read_hook
from sae_lens import SAE, JumpReLUSAE, JumpReLUSAEConfig
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file
from transformer_lens.model_bridge import TransformerBridge

import halluscope as hs
from halluscope.sae import load_dictionaries
from halluscope.sae.construction import SUPPORTED_ARCHITECTURES, parse_hook_name


@pytest.mark.parametrize(
    "hook",
    ["hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_mlp_out", "hook_attn_out", "attn.hook_z"],
)
def test_a_dictionary_reads_the_hook_in_its_metadata(model, hook):
    sae = create_identity_sae(f"blocks.1.{hook}", reshape_activations="hook_z" if "_z" in hook else "none")
    ranking = hs.rank_latents(model, sae, TRAIN)
    expected = sae.encode(read_hook(model, TRAIN[0], f"blocks.1.{hook}")).detach()
    np.testing.assert_allclose(ranking.activations.tokens[: len(expected)].toarray(), expected, atol=1e-3)
    np.testing.assert_allclose(ranking.activations.pooled[[0]].toarray()[0], expected.amax(0), atol=1e-3)
    assert ranking.health.explained_variance[0] == pytest.approx(1) and ranking.health.l0[0] == pytest.approx(
        32, abs=0.1
    )
    assert len(ranking.latent(3).output_tokens(2)) == 4


def test_a_dictionary_trained_with_center_writing_weights_reads_centered_activations(
    save_tiny_model, tmp_path
):
    hook, generator = "blocks.2.hook_resid_pre", torch.Generator().manual_seed(0)
    config = {
        "model_name": "gpt2-small",
        "hook_point": hook,
        "hook_point_layer": 2,
        "hook_point_head_index": None,
    }
    config |= {"d_in": 32, "d_sae": 64, "dtype": "torch.float32", "device": "cpu", "context_size": 128}
    config |= {"dataset_path": "Skylion007/openwebtext", "neuronpedia_id": "gpt2-small/2-res-jb"}
    config["model_from_pretrained_kwargs"] = {"center_writing_weights": True}
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    weights = create_identity_sae(hook).state_dict() | {"b_enc": torch.randn(64, generator=generator) * 0.01}
    save_file(
        {name: value.contiguous() for name, value in weights.items()}, tmp_path / "sae_weights.safetensors"
    )

    model, centered = (
        hs.HookedModel(save_tiny_model("gpt2")),
        TransformerBridge.boot_transformers(str(save_tiny_model("gpt2"))),
    )
    centered.enable_compatibility_mode(disable_warnings=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        ranking = hs.rank_latents(model, tmp_path, TRAIN)
    with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
        sae = SAE.load_from_disk(tmp_path)
    expected, raw = (
        sae.encode(read_hook(model, TRAIN[0], hook, lens)).detach() for lens in (centered, model.lens)
    )
    actual = ranking.activations.tokens[: len(expected)].toarray()
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert not np.allclose(actual, raw, atol=1e-2)
    assert ranking.latent(5).link == "https://www.neuronpedia.org/gpt2-small/2-res-jb/5"


def test_a_jumprelu_dictionary_works_on_gemma_2_and_is_saved_with_the_detector(save_tiny_model, tmp_path):
    model, hook = hs.HookedModel(save_tiny_model("gemma2")), "blocks.1.hook_resid_post"
    metadata = SAEMetadata(hook_name=hook, model_name="gemma-2-2b", prepend_bos=True)
    sae = JumpReLUSAE(JumpReLUSAEConfig(d_in=32, d_sae=64, apply_b_dec_to_input=False, metadata=metadata))
    x = read_hook(model, TRAIN[0], hook)
    sae.load_state_dict(
        create_identity_sae(hook).state_dict() | {"threshold": torch.full((64,), float(x.std()) / 2)}
    )
    detector = hs.Detector(model, ["sae"], sae=sae).fit(TRAIN)
    both = torch.cat([x, -x], dim=1)
    actual = detector.ranking().activations.tokens[: len(x)].toarray()
    np.testing.assert_allclose(actual, both * (both > x.std() / 2), atol=1e-3)
    detector.save(tmp_path)
    assert hs.Detector.load(tmp_path, model).score_many(TRAIN).equals(detector.score_many(TRAIN))


def test_a_release_and_id_are_passed_to_sae_lens(model, monkeypatch):
    calls = []
    monkeypatch.setattr(
        SAE,
        "from_pretrained",
        lambda *names, converter: calls.append(names) or create_identity_sae("blocks.0.hook_resid_post"),
    )
    assert len(load_dictionaries(["release:layer_0/width_16k", ("other", "id")], model)) == 2
    assert calls == [("release", "layer_0/width_16k"), ("other", "id")]


def test_a_dictionary_that_does_not_match_the_model_is_rejected_with_the_cause(model, tmp_path):
    broken = create_identity_sae("blocks.1.hook_resid_post", metadata={"context_size": 4})
    broken.W_dec.data *= -1
    for sae, message in [
        (broken, "explained variance is -.*longer than the 4 tokens"),
        (create_identity_sae("blocks.1.hook_resid_post", width=16), "width 16"),
        (create_identity_sae("blocks.9.hook_resid_post"), "4 layers"),
        (create_identity_sae("hook_embed"), "must be a block's"),
        (tmp_path, "Could not load"),
        ("nonsense", "not a dictionary"),
    ]:
        with pytest.raises(hs.HalluscopeError, match=message):
            hs.rank_latents(model, sae, TRAIN)
    assert hs.rank_latents(model, broken, TRAIN, force_sae=True).health.explained_variance[0] < 0


def test_the_registry_names_releases_for_a_model_and_its_fine_tune(model):
    assert hs.pretrained_releases(model) == []
    for name, release in [
        ("openai-community/gpt2", "gpt2-small-res-jb"),
        ("google/gemma-2-2b-it", "gemma-scope-2b-pt-res"),
        ("google/gemma-3-4b-it", "gemma-scope-2-4b-pt-res"),
        ("Qwen/Qwen3-8B", "qwen-scope-3-8b-base-w64k-l50"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", "qwen-scope-3-30b-a3b-base-w32k-l50"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistral-7b-res-wg"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama_scope_lxr_8x"),
        ("meta-llama/Meta-Llama-3-8B", "llama-3-8b-it-res-jh"),
    ]:
        assert release in hs.pretrained_releases(name)
    assert "llama_scope_lxr_8x" not in hs.pretrained_releases("meta-llama/Meta-Llama-3-8B")


def test_only_supported_releases_are_listed_and_the_others_are_rejected_before_download(model):
    for release, entry in get_pretrained_saes_directory().items():
        description = f"{entry.repo_id} {entry.conversion_func} {next(iter(entry.saes_map.values()))}"
        kind = re.search("transcoder|temporal", description)
        assert (release in hs.pretrained_releases(entry.model)) == (kind is None), release
        if kind:
            with pytest.raises(hs.HalluscopeError, match=f"holds {kind[0]}"):
                load_dictionaries(f"{release}:any", model)


def test_every_hook_name_in_the_registry_is_parsed():
    pattern = re.compile(r"blocks\.(\d+)\.([a-z._]*?[a-z])(?:_\d+|__.*)?")
    registry = get_pretrained_saes_directory().values()
    matches = [match for entry in registry for name in entry.saes_map if (match := pattern.fullmatch(name))]
    hooks = {(int(match[1]), match[2]) for match in matches}
    assert len({suffix for _, suffix in hooks}) >= 7
    for layer, suffix in hooks:
        expected_kind = suffix.replace("hook_", "").replace(".", "_")
        assert parse_hook_name(f"blocks.{layer}.{suffix}") == (expected_kind, layer)


@pytest.mark.parametrize(
    ("spelling", "hook"),
    [
        ("blocks.1.mlp.hook_out", "hook_mlp_out"),
        ("blocks.1.mlp.hook_in", "mlp.hook_in"),
        ("blocks.1.attn.hook_out", "hook_attn_out"),
        ("blocks.1.hook_z", "attn.hook_z"),
        ("model.layers.1", "hook_resid_post"),
        ("model.layers.1.mlp", "hook_mlp_out"),
        ("model.layers.1.self_attn", "hook_attn_out"),
        ("model.language_model.layers.1", "hook_resid_post"),
    ],
)
def test_alternative_hook_spellings_read_the_same_activation(model, spelling, hook):
    sae = create_identity_sae(spelling)
    (dictionary,) = load_dictionaries(sae, model)
    actual = dictionary.encode(model.extract(TRAIN[:1], [dictionary.feature])[dictionary.feature][:, 0])
    expected = sae.encode(read_hook(model, TRAIN[0], f"blocks.1.{hook}").flatten(1)).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_a_module_output_that_precedes_a_post_norm_is_rejected(save_tiny_model):
    with pytest.raises(hs.HalluscopeError, match="precedes ln2_post"):
        load_dictionaries(
            create_identity_sae("model.layers.1.mlp"), hs.HookedModel(save_tiny_model("gemma2"))
        )


@pytest.mark.parametrize(("kind", "fold_ln"), [("gpt2", True), ("gpt2", False), ("qwen2", True)])
def test_fold_value_biases_gives_the_z_of_the_folded_model(save_tiny_model, kind, fold_ln):
    hook, processing = "blocks.1.attn.hook_z", {"fold_value_biases": True, "fold_ln": fold_ln}
    model, folded = (
        hs.HookedModel(save_tiny_model(kind)),
        TransformerBridge.boot_transformers(str(save_tiny_model(kind))),
    )
    folded.process_weights(center_writing_weights=False, center_unembed=False, **processing)
    sae = create_identity_sae(hook)
    sae.cfg.metadata.model_from_pretrained_kwargs = processing
    expected, raw = (
        sae.encode(read_hook(model, TRAIN[0], hook, lens).flatten(1)).detach() for lens in (folded, None)
    )
    actual = hs.rank_latents(model, sae, TRAIN).activations.tokens[: len(expected)].toarray()
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert not np.allclose(actual, raw, atol=1e-2)


def test_a_sparsify_directory_loads_at_full_precision(model, tmp_path):
    source, directory = create_random_sae("topk"), tmp_path / "layers.1.mlp"
    directory.mkdir()
    (directory / "cfg.json").write_text(json.dumps({"d_in": 32, "num_latents": 64, "k": 4}))
    weights = {"encoder.weight": source.W_enc.T.contiguous(), "encoder.bias": source.b_enc}
    save_file(weights | {"W_dec": source.W_dec, "b_dec": source.b_dec}, directory / "sae.safetensors")
    (dictionary,), inputs = (
        load_dictionaries(directory, model),
        read_hook(model, TRAIN[0], "blocks.1.hook_mlp_out"),
    )
    assert dictionary.site == ("mlp_out", 1) and torch.equal(dictionary.encode(inputs), source.encode(inputs))
    with pytest.raises(hs.HalluscopeError, match="subdirectories.*layers.1.mlp"):
        load_dictionaries(tmp_path, model)


def test_a_release_keeps_its_registry_metadata_without_a_warning(save_tiny_model, tmp_path, monkeypatch):
    hook = "blocks.1.hook_resid_pre"
    create_identity_sae(hook).save_model(tmp_path)

    def load_locally(repo_id, folder_name, device, force_download, cfg_overrides):
        config = {"hook_point": hook, "d_in": 32, "d_sae": 64} | cfg_overrides
        return config, pretrained_sae_loaders.sae_lens_disk_loader(tmp_path)[1], None

    monkeypatch.setitem(pretrained_sae_loaders.NAMED_PRETRAINED_SAE_LOADERS, "sae_lens", load_locally)
    model = hs.HookedModel(save_tiny_model("gpt2"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        (dictionary,) = load_dictionaries(f"gpt2-small-res-jb:{hook}", model)
    assert dictionary.centered and dictionary.get_neuronpedia_url(5).endswith("gpt2-small/1-res-jb/5")


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("transcoder", "is a transcoder"),
        ("jumprelu_skip_transcoder", "is a transcoder"),
        ("temporal", "sequences"),
    ],
)
def test_unsupported_architectures_are_rejected_by_name(model, tmp_path, architecture, reason):
    sae = create_random_sae(
        architecture, d_out=32, apply_b_dec_to_input=False, n_heads=2, bottleneck_factor=2
    )
    sae.save_model(tmp_path)
    for source in (sae, tmp_path):
        with pytest.raises(hs.HalluscopeError, match=f"'{architecture}'.*{reason}"):
            load_dictionaries(source, model)


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_every_supported_architecture_is_ranked_and_pooled_as_it_is_scored(model, architecture):
    sae = create_random_sae(architecture)
    ranking = hs.rank_latents(model, sae, TRAIN[:40], force_sae=True)
    expected = sae.encode(read_hook(model, TRAIN[0], "blocks.1.hook_resid_post"))
    np.testing.assert_allclose(ranking.activations.pooled[[0]].toarray()[0], expected.amax(0), atol=1e-3)
    top = ranking.top(1, by="mutual_information")
    assert top.mutual_information[0] > 0 and len(ranking.latent(top.latent[0]).similar(3)) == 3


@pytest.mark.parametrize(("module", "norm"), [("mlp", "ln2_post"), ("self_attn", "ln1_post")])
def test_a_sparsify_module_output_that_precedes_a_post_norm_is_rejected(
    save_tiny_model, tmp_path, module, norm
):
    source, directory = create_random_sae("topk"), tmp_path / f"layers.1.{module}"
    directory.mkdir()
    (directory / "cfg.json").write_text(json.dumps({"d_in": 32, "num_latents": 64, "k": 4}))
    weights = {"encoder.weight": source.W_enc.T.contiguous(), "encoder.bias": source.b_enc}
    save_file(weights | {"W_dec": source.W_dec, "b_dec": source.b_dec}, directory / "sae.safetensors")
    with pytest.raises(hs.HalluscopeError, match=f"precedes {norm}"):
        load_dictionaries(directory, hs.HookedModel(save_tiny_model("gemma2")))
