import pytest
import torch
from transformers import AutoModelForCausalLM

from halluscope import HookedModel
from halluscope.model import weights
from halluscope.model.engine.features import RESID_MEAN


@pytest.fixture
def source(save_tiny_model):
    return AutoModelForCausalLM.from_pretrained(save_tiny_model("llama"))


def test_unchanged_weights_are_checksummed_once(source, save_tiny_model, monkeypatch):
    model = HookedModel(source)
    digest = model.get_weights_digest()
    assert digest == HookedModel(save_tiny_model("llama")).get_weights_digest()
    model.lens(torch.arange(5)[None])
    assert model.get_weights_digest() == digest
    monkeypatch.setattr(weights, "iterate_tensors", None)
    model.read([model.encode("Who?", "Me.")], [RESID_MEAN])
    assert model.get_weights_digest() == digest


@pytest.mark.parametrize("name", ["down_proj", "up_proj"])
def test_digest_changes_with_a_tracked_value_or_an_untracked_row_or_column(source, name):
    model, weight = HookedModel(source), getattr(source.model.layers[1].mlp, name).weight
    digests = [model.get_weights_digest()]
    with torch.no_grad():
        weight[1, 2] += 1
    digests.append(model.get_weights_digest())
    for values in (*weight.data, *weight.data.T):
        values += 1
        digests.append(model.get_weights_digest())
    weight.data[1, 2] += 1
    digests.append(model.get_weights_digest(verify=True))
    assert len(set(digests)) == len(digests)


def test_digest_changes_with_a_replaced_weight_of_the_lens(source):
    model = HookedModel(source)
    digest, mlp = model.get_weights_digest(), model.lens.blocks[0].mlp.out.original_component
    assert model.get_weights_digest() == digest
    mlp.weight = torch.nn.Parameter(2 * mlp.weight)
    assert model.get_weights_digest() != digest


def test_digest_follows_the_active_adapter(source):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(source, config)
    adapted.add_adapter("second", config)
    model = HookedModel(adapted)
    first = model.get_weights_digest()
    adapted.set_adapter("second")
    assert model.get_weights_digest() != first
    adapted.set_adapter("default")
    assert model.get_weights_digest() == first


def test_dynamic_rotary_frequencies_do_not_change_the_digest(source):
    source.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    source.config.max_position_embeddings = 8
    rotary = source.model.rotary_emb = type(source.model.rotary_emb)(source.config)
    digest, frequencies = HookedModel(source).get_weights_digest(), rotary.inv_freq
    source(torch.arange(20)[None])
    assert not torch.equal(rotary.inv_freq, frequencies)
    assert HookedModel(source).get_weights_digest() == digest
