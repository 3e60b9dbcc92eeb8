"""The built-in probes by stable kind name, and conversion of any probe to and from a state dict."""

from collections.abc import Mapping, Sequence
from typing import Any

from halluscope.errors import InputError
from halluscope.probes.base import Probe
from halluscope.probes.centroid import CentroidProbe
from halluscope.probes.entity import EntityProbe
from halluscope.probes.linear import LinearProbe
from halluscope.probes.logistic import LikelihoodProbe
from halluscope.probes.lookback import LookbackProbe
from halluscope.probes.mlp import MLPProbe
from halluscope.probes.sae import SAEProbe
from halluscope.probes.steering.probe import SteeringProbe
from halluscope.probes.window import WindowProbe

# The keys are stored in checkpoints: renaming one requires a migration.
PROBE_REGISTRY: dict[str, type[Probe]] = {
    "centroid": CentroidProbe,
    "lookback": LookbackProbe,
    "sae": SAEProbe,
    "linear": LinearProbe,
    "likelihood": LikelihoodProbe,
    "steering": SteeringProbe,
    "window": WindowProbe,
    "entity": EntityProbe,
    "mlp": MLPProbe,
}
DEFAULT_PROBES = ("centroid", "lookback", "sae", "linear", "likelihood")

type ProbeSpec = str | Probe | Sequence[str | Probe] | None


def resolve_probes(probes: ProbeSpec, sae: Any = None, force_sae: bool = False) -> list[Probe]:
    """Create probes from kind names, "a,b", "all" or `Probe` objects. Objects are copied."""
    if probes is None or probes == "all":
        probes = DEFAULT_PROBES if probes is None else [*DEFAULT_PROBES, "steering"]
    elif isinstance(probes, str | Probe):
        probes = [name.strip() for name in probes.split(",")] if isinstance(probes, str) else [probes]
    trainable_kinds = [kind for kind, cls in PROBE_REGISTRY.items() if cls is not MLPProbe]
    for probe in probes:
        if not isinstance(probe, Probe) and not (isinstance(probe, str) and probe in trainable_kinds):
            kinds = ", ".join(trainable_kinds)
            raise InputError(f"Unknown probe {probe!r}. Choose from {kinds}, or pass a `Probe` object.")
    if sae is not None and "sae" not in probes:
        raise InputError("`sae` was given, but 'sae' is not among the probes' names.")
    specs = [SAEProbe(sae, force_sae=force_sae) if probe == "sae" else probe for probe in probes]
    resolved = [PROBE_REGISTRY[spec]() if isinstance(spec, str) else spec.copy() for spec in specs]
    names = [getattr(probe, "name", "") for probe in resolved]
    if not names or not all(names) or len(set(names)) < len(names):
        raise InputError(f"`probes` requires at least one probe, each with a unique `name`, got {names}.")
    return resolved


def export_probe(probe: Probe) -> dict[str, Any]:
    """The probe's `name`, `kind`, `config` and `state`.

    An unregistered probe's kind is its class name, and its state includes all its public attributes.
    """
    config, state = probe.get_config(), probe.state_dict()
    kind = next((kind for kind, cls in PROBE_REGISTRY.items() if cls is type(probe)), None)
    if kind is None:
        public = {key: value for key, value in vars(probe).items() if not key.startswith("_")}
        state = {key: value for key, value in public.items() if key not in (*config, "name")} | state
    return {"name": probe.name, "kind": kind or type(probe).__name__, "config": config, "state": state}


def restore_probe(entry: Mapping[str, Any], custom_classes: Sequence[type[Probe]] = ()) -> Probe:
    """The inverse of `export_probe`. `custom_classes` are the unregistered classes that may occur."""
    classes = PROBE_REGISTRY | {cls.__name__: cls for cls in custom_classes}
    if (kind := entry["kind"]) not in classes:
        raise InputError(f"The detector has a custom probe. Pass its class: probes=[{kind}].")
    probe = classes[kind].from_state_dict(entry["config"], entry["state"])
    vars(probe)["name"] = entry["name"]
    return probe
