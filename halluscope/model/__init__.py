"""Everything that touches the language model. The only importer of TransformerLens and `transformers`."""

from halluscope.model.architecture import Architecture, resolve_layers
from halluscope.model.engine.batching import plan_batches
from halluscope.model.engine.features import Features
from halluscope.model.hooked_model import DEFAULT_MODEL, HookedModel, to_hooked_model
from halluscope.model.hooks import Intervention, Steering
from halluscope.model.signals import Feature, Last, Max, Mean, Reducer, Signal, Window
from halluscope.model.tokens import Tokens
from halluscope.model.view import View

__all__ = [
    "DEFAULT_MODEL",
    "Architecture",
    "Feature",
    "Features",
    "HookedModel",
    "Intervention",
    "Last",
    "Max",
    "Mean",
    "Reducer",
    "Signal",
    "Steering",
    "Tokens",
    "View",
    "Window",
    "plan_batches",
    "resolve_layers",
    "to_hooked_model",
]
