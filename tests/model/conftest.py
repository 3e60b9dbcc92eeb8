from contextlib import contextmanager
from functools import cache

import pytest
from model import reference

from halluscope import HookedModel
from halluscope.model.engine.backend import Backend


@pytest.fixture(scope="session")
def load_pair(save_tiny_model):
    """A function from a kind to our model and a separate, plain `transformers` copy."""
    return cache(
        lambda kind: (HookedModel(save_tiny_model(kind)), reference.load_model(save_tiny_model(kind)))
    )


@pytest.fixture(scope="session")
def load_bridge(save_tiny_model):
    """A function from a kind to our model around a user's own bridge, which has no fused copy."""
    from transformer_lens.model_bridge import TransformerBridge

    return cache(lambda kind: HookedModel(TransformerBridge.boot_transformers(str(save_tiny_model(kind)))))


@pytest.fixture
def fresh_model(save_tiny_model):
    """A tiny Llama that one test may change."""
    return HookedModel(save_tiny_model("llama"))


@pytest.fixture
def record_passes(monkeypatch):
    """`with record_passes() as shapes` lists the shape of the token ids in each forward pass."""

    @contextmanager
    def record():
        shapes, run = [], Backend.run

        def run_and_record(backend, token_ids, *args, **kwargs):
            shapes.append(tuple(token_ids.shape))
            return run(backend, token_ids, *args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(Backend, "run", run_and_record)
            yield shapes

    return record
