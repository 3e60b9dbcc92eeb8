import copy
from functools import cache
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def save_tiny_model(tmp_path_factory):
    """A function from a kind in `tiny.KINDS` to the directory of a tiny model, written on first use."""
    import tiny
    from transformers.utils import logging

    logging.disable_progress_bar()
    return cache(lambda kind: tiny.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def model(save_tiny_model):
    """The tiny grouped-query Llama, with a chat template. Tests share it, so leave it unchanged."""
    from halluscope import HookedModel

    return HookedModel(save_tiny_model("llama"), dtype="float32")


_THREADS = torch.get_num_threads()


def pytest_runtest_setup(item):
    """Threads only slow a tiny model down."""
    torch.set_num_threads(_THREADS if item.get_closest_marker("real") else 1)


@pytest.fixture(scope="session")
def detector(model):
    """The default probes on synthetic examples. Tests share it, so change only a `copy.copy` of it."""
    import synthetic

    from halluscope import Detector

    return Detector(model).fit(synthetic.examples(60))


@pytest.fixture(scope="session")
def red_flag_detector(detector):
    """`detector`, but every active latent among its top red flags fires. A random model has none to fire."""
    probe, clone = copy.copy(detector.probes["sae"]), copy.copy(detector)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halluscope.probes.sae._MAX_Q_VALUE", 2)
        probe._set_ranking(detector.ranking(), probe.columns.numpy())
    probe.activation_thresholds *= 0
    clone._state = copy.replace(detector._state, probes=detector.probes | {"sae": probe})
    return clone


@pytest.fixture(scope="session")
def span_detector(model):
    import synthetic

    from halluscope import Detector

    return Detector(model).fit(synthetic.examples(40, spans=True))


@pytest.fixture(scope="session")
def saved(detector, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "detector"
    detector.save(directory)
    return directory


@pytest.fixture(scope="session")
def pretrained_root(model, tmp_path_factory):
    """A directory with a detector for `model` that has the shipped ones' probes. Its network is random."""
    import synthetic

    from halluscope import Detector
    from halluscope.probes.mlp import SMOOTHING_WIDTHS, MLPProbe

    shapes = {
        "mean": (model.d_model,),
        "hidden_weight": (model.d_model, 8),
        "hidden_bias": (8,),
        "output_weight": (8, 3),
        "output_bias": (3,),
        "span_weight": (3 * len(SMOOTHING_WIDTHS), 2),
        "span_bias": (2,),
    }
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    probe = MLPProbe([("resid_post", [2])], weights | {"std": torch.ones(model.d_model)}, span_threshold=1.0)
    passage = "The river is long. The city is old."
    examples = [copy.replace(e, context=passage) for e in synthetic.examples(20)] + [
        *synthetic.examples(20, seed=9)
    ]
    root = tmp_path_factory.mktemp("pretrained")
    Detector(model, [probe, "sae"]).fit(examples).save(root / Path(model.name).name)
    return root


@pytest.fixture
def shipped(pretrained_root, monkeypatch):
    """Makes that detector the "general" one."""
    monkeypatch.setattr("halluscope.pretrained._ROOT", pretrained_root)
