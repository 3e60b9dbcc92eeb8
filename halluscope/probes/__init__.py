"""The probes: one module each, with a common base class and a registry."""

from halluscope.probes.base import OutOfFoldResult, Probe, TrainingSet
from halluscope.probes.centroid import CentroidProbe
from halluscope.probes.entity import EntityProbe
from halluscope.probes.linear import LinearProbe
from halluscope.probes.logistic import LikelihoodProbe, LogisticProbe
from halluscope.probes.lookback import LookbackProbe
from halluscope.probes.registry import resolve_probes
from halluscope.probes.sae import SAEProbe
from halluscope.probes.steering.probe import SteeringProbe
from halluscope.probes.window import WindowProbe

__all__ = [
    "CentroidProbe",
    "EntityProbe",
    "LikelihoodProbe",
    "LinearProbe",
    "LogisticProbe",
    "LookbackProbe",
    "OutOfFoldResult",
    "Probe",
    "SAEProbe",
    "SteeringProbe",
    "TrainingSet",
    "WindowProbe",
    "resolve_probes",
]
