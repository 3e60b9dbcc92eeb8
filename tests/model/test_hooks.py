"""Steering, and living beside the user's own hooks."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tiny
import torch
from model import reference
from model.reference import EXAMPLES, compute_error, make_token_feature

from halluscope import HalluscopeError, HookedModel
from halluscope.model import Feature, Intervention, Mean, Signal, Steering
from halluscope.model.hooks import HOOK_NAMES

VECTOR = torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))


def count_hooks(model):
    return sum(len(point._forward_hooks) for point in set(model.lens.hook_dict.values()))


def compute_reference_means(model, hf_model, edit):
    """The reference's answer means, with an edit to the output of block 1."""

    def hook(module, inputs, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    with reference.find_blocks(hf_model)[1].register_forward_hook(hook):
        return torch.stack(
            [
                reference.compute_signals(hf_model, t)["resid_post"].mean(0)
                for t in model.encode_many(EXAMPLES)
            ]
        )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_steer_adds_a_vector_at_every_position_and_only_inside_its_block(load_pair, kind):
    model, hf_model = load_pair(kind)
    before = model.extract(EXAMPLES).resid_mean
    with model.steer(VECTOR, -3):
        steered = model.extract(EXAMPLES).resid_mean
    assert (
        compute_error(steered, compute_reference_means(model, hf_model, lambda resid: resid + VECTOR)) < 1e-4
    )
    assert compute_error(steered, before) > 0.01
    assert torch.equal(model.extract(EXAMPLES).resid_mean, before)


def test_steers_nest_and_reach_inspect(model):
    plain = model.inspect("Who?", "Me.").resid_post
    with model.steer(VECTOR, 2), model.steer(VECTOR.numpy(), 2):
        steered = model.inspect("Who?", "Me.").resid_post
    assert compute_error(steered[2], plain[2] + 2 * VECTOR) < 1e-5


def test_a_steered_signal_is_read_apart_from_the_plain_ones(load_pair):
    model, hf_model = load_pair("llama")
    plain, steered = (
        Feature(Signal("resid_post", intervention=s), Mean()) for s in (None, Steering(VECTOR, 1))
    )
    features = model.extract(EXAMPLES, [plain, steered])
    assert (
        compute_error(features[plain], compute_reference_means(model, hf_model, lambda resid: resid)) < 1e-4
    )
    assert (
        compute_error(
            features[steered], compute_reference_means(model, hf_model, lambda resid: resid + VECTOR)
        )
        < 1e-4
    )


def test_another_steering_vector_gets_other_features(load_pair):
    model, hf_model = load_pair("llama")
    vector, features = VECTOR.clone(), []
    for _ in range(2):
        features.append(Feature(Signal("resid_post", intervention=Steering(vector, 1)), Mean()))
        vector *= 2
    for feature, factor in zip(features, (1, 2), strict=True):
        expected = compute_reference_means(
            model, hf_model, lambda resid, factor=factor: resid + factor * VECTOR
        )
        assert compute_error(model.extract(EXAMPLES, [feature])[feature], expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("name", [*sorted(set(HOOK_NAMES.values())), "blocks.{}.attn.hook_v"])
def test_an_edit_acts_alike_on_the_fused_model_and_on_a_bridge(load_pair, load_bridge, kind, name):
    def scale(activation):
        return activation * (activation if "pattern" in name else torch.linspace(0, 2, activation.shape[-1]))

    intervention = Intervention([(name.format(1), scale)], f"scale {name}")
    plain, edited = (Feature(Signal("final", intervention=each), Mean()) for each in (None, intervention))
    actual, expected = (
        m.extract(EXAMPLES[:3], [plain, edited]) for m in (load_pair(kind)[0], load_bridge(kind))
    )
    assert (
        compute_error(actual[edited], expected[edited]) < 1e-4 < compute_error(actual[edited], actual[plain])
    )


def test_steering_reaches_direct_calls_of_the_lens_but_no_other_thread(fresh_model):
    ids, plain = torch.tensor([[10, 11, 12]]), fresh_model.extract(EXAMPLES, keep=False).resid_mean
    logits = fresh_model.lens(ids)
    with fresh_model.steer(VECTOR, 1), ThreadPoolExecutor(1) as pool:
        assert not torch.allclose(fresh_model.lens(ids), logits)
        assert torch.equal(pool.submit(fresh_model.lens, ids).result(), logits)
        assert torch.equal(pool.submit(lambda: fresh_model.extract(EXAMPLES).resid_mean).result(), plain)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_threads_get_the_serial_features_and_leave_the_cache_correct(save_tiny_model, kind):
    model = HookedModel(save_tiny_model(kind))
    expected = model.extract(EXAMPLES, keep=False).resid_mean

    def extract(index):
        with model.steer(VECTOR, 1):
            model.inspect(EXAMPLES[index])
        return HookedModel(model.lens).extract([EXAMPLES[index]], keep=False).resid_mean, model.extract(
            [EXAMPLES[index]]
        ).resid_mean

    with ThreadPoolExecutor(4) as pool:
        for actual in zip(*pool.map(extract, range(len(EXAMPLES))), strict=True):
            assert compute_error(torch.cat(actual), expected) < 1e-4
    assert compute_error(model.extract(EXAMPLES).resid_mean, expected) < 1e-4


def test_an_adapters_own_hooks_are_not_the_users(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, "granite", {**tiny.CONFIGS["llama"], "residual_multiplier": 0.5})
    model = HookedModel(tiny.save("granite", tmp_path))
    assert model.backend.select_layout([10]) == {10: "padded"}
    errors = reference.compute_signal_errors(
        model, reference.load_model(tmp_path), ["resid_post", "lookback"]
    )
    assert max(errors.values()) < 1e-4


@pytest.mark.parametrize(
    ("vector", "layer", "message"), [(VECTOR[:5], 0, r"shape \(32,\)"), (VECTOR, 4, "layers 0 to 3")]
)
def test_a_wrong_vector_or_layer_is_refused(model, vector, layer, message):
    with pytest.raises(HalluscopeError, match=message), model.steer(vector, layer):
        pass


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_after_an_error_our_hooks_are_gone_and_the_users_remain(fresh_model, failure):
    def fail(resid, hook):
        raise failure

    before = count_hooks(fresh_model)
    fresh_model.lens.add_hook("blocks.2.hook_resid_post", fail)
    with pytest.raises(failure), fresh_model.steer(VECTOR, 1):
        fresh_model.extract(EXAMPLES)
    assert (count_hooks(fresh_model), fresh_model.backend.active_edits) == (before + 1, ())
    with pytest.raises(failure):
        fresh_model.inspect("Who?", "Me.")


def test_an_unknown_hook_is_named_and_leaves_no_other_behind(model):
    before = count_hooks(model)
    hooks = [("blocks.0.hook_resid_post", torch.neg), ("blocks.0.hook_nothing", torch.neg)]
    with pytest.raises(HalluscopeError, match="no hook named 'blocks.0.hook_nothing'"), model.edit(hooks):
        pass
    assert (count_hooks(model), model.backend.active_edits) == (before, ())


def test_a_capture_that_never_fires_raises(fresh_model):
    fresh_model.backend.fused.model.config.num_hidden_layers = 3
    with pytest.raises(HalluscopeError, match="blocks.3.*never fired"):
        fresh_model.extract(EXAMPLES)


def zero_last_position(resid, hook=None):
    return torch.cat([resid[:, :-1], 0 * resid[:, -1:]], dim=1)


def attach_through_transformer_lens(model):
    return model.lens.hooks(fwd_hooks=[("blocks.1.hook_resid_post", partial(zero_last_position))])


def attach_through_torch(model):
    point = model.lens.hook_dict["blocks.1.hook_resid_post"]
    return point.register_forward_hook(lambda module, inputs, output: zero_last_position(output))


@pytest.mark.parametrize("attach", [attach_through_transformer_lens, attach_through_torch])
def test_a_users_hook_sees_whole_single_texts_and_is_never_cached(load_pair, record_passes, attach):
    model, hf_model = load_pair("llama")
    before = model.extract(EXAMPLES).resid_mean
    with attach(model), record_passes() as shapes:
        hooked = model.extract(EXAMPLES)
    assert (
        compute_error(hooked.resid_mean, compute_reference_means(model, hf_model, zero_last_position)) < 1e-4
    )
    assert set(shapes) == {(1, len(tokens.ids)) for tokens in hooked.tokens}
    assert torch.equal(model.extract(EXAMPLES).resid_mean, before)
    assert model.backend.select_layout([10]) == {10: "fused"}


def test_the_users_own_run_with_cache_still_works_and_leaves_sharing_on(fresh_model):
    view = fresh_model.inspect("Who?", "Me.")
    fresh_model.extract(EXAMPLES, [make_token_feature("likelihood")])
    _, cache = fresh_model.lens.run_with_cache(view.tokens.ids[None])
    assert compute_error(cache["blocks.3.hook_resid_post"][0].detach(), view.resid_post[3]) < 1e-5
    assert fresh_model.backend.select_layout([10]) == {10: "fused"}
