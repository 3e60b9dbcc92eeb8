"""Detect hallucinations from a language model's internals, and see why."""

# The imports are lazy, because TransformerLens and SAE-Lens take seconds to import.
lazy from halluscope.api import Detector
lazy from halluscope.causal.attribution_patching import compute_attribution
lazy from halluscope.causal.experiment import run_intervention
lazy from halluscope.data import Example, Examples, load_examples, load_questions
lazy from halluscope.data.contradictions import create_contradictions
lazy from halluscope.detector.labeling import label_generations
lazy from halluscope.errors import CheckpointError, HalluscopeError, InputError, ModelMismatchError
lazy from halluscope.evaluation.comparison import compare_evaluations
lazy from halluscope.evaluation.layer_sweep import sweep_layers
lazy from halluscope.model import Feature, HookedModel, Intervention, Last, Max, Mean, Reducer, Signal, Window
lazy from halluscope.probes import (
    CentroidProbe,
    EntityProbe,
    LikelihoodProbe,
    LinearProbe,
    LogisticProbe,
    LookbackProbe,
    Probe,
    SAEProbe,
    SteeringProbe,
    WindowProbe,
)
lazy from halluscope.probes.dictionaries import train_sae
lazy from halluscope.red_flags import describe_latents, match_latents, rank_latents
lazy from halluscope.sae import pretrained_releases

__all__ = [
    "CentroidProbe",
    "CheckpointError",
    "Detector",
    "EntityProbe",
    "Example",
    "Examples",
    "Feature",
    "HalluscopeError",
    "HookedModel",
    "InputError",
    "Intervention",
    "Last",
    "LikelihoodProbe",
    "LinearProbe",
    "LogisticProbe",
    "LookbackProbe",
    "Max",
    "Mean",
    "ModelMismatchError",
    "Probe",
    "Reducer",
    "SAEProbe",
    "Signal",
    "SteeringProbe",
    "Window",
    "WindowProbe",
    "compare_evaluations",
    "compute_attribution",
    "create_contradictions",
    "describe_latents",
    "label_generations",
    "load_examples",
    "load_questions",
    "match_latents",
    "pretrained_releases",
    "rank_latents",
    "run_intervention",
    "sweep_layers",
    "train_sae",
]
