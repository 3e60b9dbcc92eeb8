"""Converts earlier checkpoint formats to the current one.

The formulas here are frozen copies of the old format's defaults. They must not follow the current ones.
"""

import hashlib
import math
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from scipy.special import logit

from halluscope.data import Example
from halluscope.errors import ModelMismatchError
from halluscope.evaluation.baselines import hash_term
from halluscope.model import HookedModel
lazy from halluscope.model.weights import load_offloaded

type StateDict = dict[str, Any]

_KINDS = {
    "CentroidProbe": "centroid",
    "LookbackProbe": "lookback",
    "SAEProbe": "sae",
    "LinearProbe": "linear",
    "LikelihoodProbe": "likelihood",
    "SteeringProbe": "steering",
    "WindowProbe": "window",
}
# Format 1 records only a class name, so a custom subclass of a built-in probe is recognized by attributes.
_SIGNATURES = {
    "centroid": {"layers", "whiten", "truthful", "hallucinated"},
    "linear": {"layers", "picked", "by_layer", "weight"},
    "lookback": {"heads", "weight", "penalty"},
    "sae": {"dictionaries", "watched", "usual", "weight"},
    "steering": {"vector", "centroids", "curve", "kappa"},
    "window": {"width", "smoothed", "alone", "weight"},
}
_RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    "linear": {"picked": "mean_layers"},
    "sae": {"given": "has_pretrained_sae", "watched": "monitored_flags", "usual": "truthful_quantiles"},
    "window": {"smoothed": "smoothed_platt", "alone": "token_platt", "threshold": "span_threshold"},
}


def migrate_encoding(manifest: StateDict, version: int) -> StateDict:
    """Return the manifest's encoded state dict, with the current codec's tags."""
    if version > 1:
        return manifest["detector"]
    fitted = _convert_tags(manifest["fitted"])["attributes"]
    return {"model": manifest["model"], "settings": manifest["settings"], "fitted": fitted}


def migrate_model_record(state: StateDict) -> StateDict:
    """Return the record of the detector's model, with the entries that earlier formats may lack."""
    record = {"prompt_version": 1, "reloadable": True, "path": None} | state["model"]
    return record | {"fingerprint": None} if isinstance(record["fingerprint"], list) else record


def check_format_1_weights(model: HookedModel, record: StateDict) -> None:
    """Format 1 records 32 samples of some weights, in TransformerLens's layout, as its fingerprint."""
    if not isinstance(record["fingerprint"], list):
        return
    modules = [(model.lens.embed, ["W_E"])]
    modules += [(block, ["attn.W_Q", "attn.W_O", "mlp.W_out"]) for block in model.lens.blocks]
    samples = []
    for module, names in modules:
        with load_offloaded(*module.modules()):
            for name in names:
                with suppress(AttributeError):  # A recurrent or mixture-of-experts block lacks the weight.
                    weight = attrgetter(name)(module).detach()
                    indices = torch.arange(1, 33) * 2654435761 % weight.numel()
                    samples.append(weight[torch.unravel_index(indices, weight.shape)].float().cpu())
    actual, expected = torch.cat(samples), torch.tensor(record["fingerprint"])
    if len(actual) != len(expected) or not torch.allclose(actual, expected, rtol=2**-7, atol=1e-6):
        raise ModelMismatchError(
            f"The detector was fitted on {record['name']}, and the model {model.name} does not match: "
            "its weights differ. Pass the right one as model=, or fit again."
        )


def migrate_probes(state: StateDict, version: int) -> list[StateDict]:
    """Return the probe entries. Those of format 1 lack their layers, which depend on the model."""
    entries = state["probes"] if version > 1 else _convert_format_1_probes(state)
    return entries if version > 2 else list(map(_convert_red_flags, entries))


def _convert_format_1_probes(state: StateDict) -> list[StateDict]:
    entries = []
    for name, probe in state["fitted"]["probes"].items():
        renamed = _RENAMED_ATTRIBUTES.get(_detect_base_kind(probe["attributes"]), {})
        attributes = {renamed.get(key, key): value for key, value in probe["attributes"].items()}
        if "smoothed_platt" in attributes:  # A window probe, whose weights for `overlap` are zero.
            weight = attributes["weight"]
            zeros = {"unmatched": torch.zeros(1, 8), "unmatched_resid_post": 0 * weight["resid_post"]}
            attributes["weight"] = weight | zeros
        kind = _KINDS.get(probe["class"], probe["class"])
        entries.append({"name": name, "kind": kind, "config": {}, "state": attributes})
    return entries


def migrate_state(state: StateDict, version: int, layer_count: int) -> StateDict:
    """Return the state dict in the current format. `layer_count` is that of the detector's model."""
    if version < 2:
        state = _convert_format_1(state, layer_count)
    return _convert_format_2(state) if version < 3 else state


def _convert_format_1(state: StateDict, layer_count: int) -> StateDict:
    fitted, settings = state["fitted"], dict(state["settings"])
    baselines = dict(fitted["baselines"]["attributes"])
    term_hashes = np.array(list(map(hash_term, baselines["terms"])), dtype=np.int64)
    calibration, ood = fitted["calibration"]["attributes"], fitted["familiarity"]["attributes"]
    auto_window = settings.pop("automatic")
    return {
        "model": state["model"] | {"fingerprint": None},  # Its weight samples cannot detect every change.
        "settings": settings,
        "auto_window": auto_window,
        "probes": [
            entry | {"config": _resolve_config(probe["attributes"], layer_count)}
            for entry, probe in zip(_convert_format_1_probes(state), fitted["probes"].values(), strict=True)
        ],
        "calibration": {
            **{key: calibration[key] for key in ("weights", "means", "slope", "intercept")},
            "base_rate": calibration["rate"],
            "truthful_evidence": calibration["truthful"],
            "interpolated_rate": settings["false_alarm_rate"],
        },
        "ood_detector": {
            "layer": layer_count // 2,
            "mean": ood["centre"],
            "std": ood["spread"],
            "components": ood["axes"],
            "variances": ood["variances"],
            "noise_variance": ood["noise"],
            "threshold": ood["limit"],
        },
        "baselines": {key: baselines[key] for key in ("signs", "idf", "weights")}
        | {"term_hashes": term_hashes},
        "provenance": {
            "question_count": len(fitted["seen"]),
            "split_rule": "Training questions are matched by their exact text, passage and history.",
            "training_keys": [],
            "format_1_keys": fitted["seen"],
        },
        "feature_means": fitted["centres"],
        "position_threshold": fitted["position_threshold"],
        "requires_context": False,  # Format 1 does not record it.
        "peak_evidence": fitted["peaks"],
        **dict.fromkeys(["scripts", "prompt_scorer", "fixed_threshold"]),
    }


def _convert_format_2(state: StateDict) -> StateDict:
    """Format 2 has one calibration, or a second one for passages, in parallel entries."""
    group = _convert_group(state["calibration"], state["peak_evidence"])
    base_rate, threshold = state["settings"]["base_rate"], state["fixed_threshold"]
    groups = {"all": group | {"fixed_threshold": threshold}}
    if state.get("context_calibration"):
        min_length = max(1, state.get("min_context_length", 0))
        passage_group = _convert_group(state["context_calibration"], state["context_peak_evidence"])
        if threshold is not None:  # It is a raw logit of the first group, and one risk for both.
            first, second = group["calibration"], passage_group["calibration"]
            shift = _get_intercept(first, base_rate) - _get_intercept(second, base_rate)
            passage_group["fixed_threshold"] = (first["slope"] * threshold + shift) / second["slope"]
        groups = {
            "without a passage": groups["all"] | {"condition": {"max_passage_length": min_length - 1}},
            "with a passage": passage_group | {"condition": {"min_passage_length": min_length}},
        }
    provenance, scorer = dict(state["provenance"]), state["prompt_scorer"]
    provenance["exact_text_keys"] = provenance.pop("format_1_keys", ())
    return state | {
        "probes": migrate_probes(state, 2),
        "risk_model": {"groups": groups, "ood_detector": state["ood_detector"], "scripts": state["scripts"]},
        "provenance": provenance,
        "prompt_scorer": scorer and scorer | {"calibration": _convert_calibration(scorer["calibration"])},
    }


def _convert_red_flags(entry: StateDict) -> StateDict:
    """Format 2 has no latent labels, and checks every answer for insignificant red flags too."""
    state = entry["state"]
    if "monitored_flags" not in state:
        return entry
    flags, defaults = state["monitored_flags"], {"label": "", "label_score": np.nan, "supervised": False}
    labels = [f"the tokens {', '.join(map(repr, tokens[:3]))}" for tokens in flags.top_tokens]
    flags = flags.assign(**defaults | {"label": labels})
    is_significant = flags.q_value.to_numpy() < 0.05
    quantiles = state["truthful_quantiles"][:, is_significant]
    converted = {
        "table": state["table"].assign(**defaults, specific_to=""),
        "monitored_flags": flags[is_significant].reset_index(drop=True),
        "truthful_quantiles": quantiles,
        "activation_thresholds": quantiles[-3:-2].numpy(),  # About the 99th percentile, for every length.
    }
    return entry | {"state": state | converted}


def _convert_group(calibration: StateDict, peaks: np.ndarray) -> StateDict:
    return {
        "calibration": _convert_calibration(calibration),
        "condition": {},
        "peak_logits": _embed_interpolated_threshold(peaks, calibration.get("interpolated_rate")),
        "fixed_threshold": None,
        "ood_detector": None,
    }


def _convert_calibration(calibration: StateDict) -> StateDict:
    converted = dict(calibration)
    sample, rate = converted.pop("truthful_evidence"), converted.pop("interpolated_rate", None)
    return converted | {"truthful_logits": _embed_interpolated_threshold(sample, rate)}


def _embed_interpolated_threshold(sample: np.ndarray, rate: float | None) -> np.ndarray:
    """Move one order statistic, so that the threshold at `rate` is format 1's interpolated quantile."""
    if rate is None or not (rank_from_top := min(math.floor((len(sample) + 1) * rate + 1e-9), len(sample))):
        return sample
    sample, index = np.sort(sample).astype(float), len(sample) - rank_from_top
    value = np.quantile(sample, 1 - rate, method="weibull") - 1e-4  # The threshold adds this tie tolerance.
    return np.r_[sample[:index].clip(max=value), value, sample[index + 1 :]]


def _get_intercept(calibration: StateDict, base_rate: float | None) -> float:
    shift = 0 if base_rate is None else logit(base_rate) - logit(calibration["base_rate"])
    return float(calibration["intercept"] + shift)


def compute_exact_text_keys(example: Example) -> set[str]:
    """Format 1's question hash of the example, as it is and with the question's whitespace collapsed."""
    history = tuple(map(tuple, example.history))
    questions = example.question, " ".join(example.question.split())
    return {
        hashlib.blake2b(repr((question, example.context, history)).encode(), digest_size=8).hexdigest()
        for question in questions
    }


def _convert_tags(value: Any) -> Any:
    match value:
        case list():
            return list(map(_convert_tags, value))
        case {"object": [class_name, attributes]}:
            return {"class": class_name, "attributes": {k: _convert_tags(v) for k, v in attributes.items()}}
        case {"dictionary": [index, name, centered]}:
            return {"$dictionary": [index, {"name": name, "centered": centered}]}
        case dict():
            return {f"${tag}": _convert_tags(body) for tag, body in value.items()}
    return value


def _detect_base_kind(attributes: StateDict) -> str:
    return next((kind for kind, keys in _SIGNATURES.items() if keys <= attributes.keys()), "")


def _resolve_config(attributes: StateDict, layer_count: int) -> StateDict:
    """The settings that format 1 left implicit, such as layers that it derived from the depth."""
    match _detect_base_kind(attributes):
        case "centroid":
            return {"pooled_layers": attributes["layers"] or list(range(layer_count)[-4:])}
        case "linear":
            first = round(0.4 * layer_count)
            last = max(first, round(0.8 * layer_count) - 1)
            band = np.unique(np.linspace(first, last, 12).round()).astype(int).tolist()
            return {"band_layers": attributes["layers"] or band}
        case "window":
            return {
                "layers": [layer_count * 6 // 10],
                "lookback_layers": list(range(layer_count)),
                "smoothing_widths": [attributes["width"]],
                "temperature": 0,
                "requires_context": False,
            }
        case "lookback":
            return {"lookback_layers": list(range(layer_count))}
    return {}
