"""The HTML report, and the detector's summary card."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd
from markupsafe import Markup

from halluscope import plots
from halluscope.data.example import FIELDS
from halluscope.detector.detector import FittedDetector
from halluscope.detector.risk_model import FOLD_COLUMN
from halluscope.evaluation.evaluation import Evaluation, format_metrics, render_verdict
from halluscope.model import HookedModel
from halluscope.plots import Figure, Labels, cards, markup
from halluscope.plots.cards import render_dictionary_health, render_mistakes, render_red_flag_table
from halluscope.plots.export import write_file
from halluscope.plots.markup import render_captioned, render_details, render_key_values, render_table
from halluscope.plots.page import render_page
from halluscope.probes.protocols import FigureSource, RedFlagSource
from halluscope.progress import show_activity

type Elements = Iterator[Markup | Figure]
_NO_EVALUATION = (
    "No verdict: the detector has not been tested here on held-out questions, so nothing below shows that it "
    "beats the baselines. Pass labelled examples to `report`, or fit with a test size above 0."
)
_MAX_BREAKDOWNS, _MAX_CATEGORY_VALUES, _RED_FLAG_COUNT = 4, 50, 20
_METRIC_TERMS = {
    "AUROC": "the probability that a hallucinated answer scores higher than a truthful one. 0.5 is chance.",
    "average precision": "the fraction of flagged answers that are hallucinated, averaged over thresholds.",
    "pair accuracy": "like AUROC, but only between answers to the same question.",
    "probe": "a classifier on one kind of internal signal. The detector combines the probes into the risk.",
}


@show_activity("Writing the report")
def write_report(
    detector: FittedDetector, evaluation: Evaluation | None, path: str | Path, labels: Labels | None
) -> Path:
    """Uses only the evaluation's scores and the probes' state, and runs no forward pass."""
    red_flag_probe = detector.red_flag_probe
    sections: dict[str, list[Markup | Figure]] = {
        "Against the baselines": list(_render_evaluation(evaluation)) if evaluation else [],
        "Mistakes": [render_mistakes(evaluation.mistakes())] if evaluation else [],
        "Inside the model": list(_create_probe_figures(detector, evaluation)),
        "Red flags": list(_render_red_flags(red_flag_probe, labels)) if red_flag_probe else [],
        "The detector": list(_render_settings(detector)),
    }
    verdict = render_verdict(evaluation) if evaluation else _render_validation(detector)
    header = [_render_scope(detector, evaluation), *(verdict or [markup.render_warning(_NO_EVALUATION)])]
    header += _render_notice(detector)
    return write_file(path, render_page("halluscope report", header, sections).encode(errors="replace"))


def render_detector_card(detector: FittedDetector) -> str:
    parts = [*_render_validation(detector), *_render_notice(detector), *_render_settings(detector)]
    return markup.render_card(markup.render_title("Detector"), *parts)


def render_unfitted_card(model: HookedModel, probe_names: Sequence[str]) -> str:
    settings = {"model": model.name, "template": model.template, "probes": ", ".join(probe_names)}
    parts = render_key_values(settings), markup.render_note("Not fitted yet.")
    return markup.render_card(markup.render_title("Detector"), *parts)


def _render_scope(detector: FittedDetector, evaluation: Evaluation | None) -> Markup:
    caption = (
        "The detector reads a language model's internal activations, and gives each answer a risk: the "
        "estimated probability that it is hallucinated."
    )
    scope = {
        "Model": detector.model.name,
        "Fitted on": detector.state.provenance.describe(),
        "Tested on": _describe_test_set(detector, evaluation) if evaluation else "no examples",
        "Threshold": f"An answer is flagged if its risk exceeds {_format_threshold(detector)}.",
    }
    return render_captioned(caption, render_key_values(scope))


def _describe_test_set(detector: FittedDetector, evaluation: Evaluation) -> str:
    counts = "{answers:,} answers to {questions:,} questions, {hallucinated:,} of them hallucinated"
    size, fold_count = counts.format_map(evaluation.summary), evaluation.scores[FOLD_COLUMN].nunique()
    if evaluation is detector.state.validation:
        return f"held-out domains of the training set ({size})"
    sources = ", ".join(evaluation.examples.source_names) or "in-memory examples"
    method = f", by {fold_count}-fold cross-validation with a threshold for each fold"
    return f"{sources} ({size}){method if fold_count > 1 else ''}"


def _render_validation(detector: FittedDetector) -> list[Markup]:
    verdict = detector.state.provenance.validation_verdict
    return [markup.render_note(f"On held-out domains of the training set: {verdict}")] if verdict else []


def _render_notice(detector: FittedDetector) -> list[Markup]:
    return [markup.render_warning(detector.notice)] if detector.notice else []


def _format_threshold(detector: FittedDetector) -> str:
    (_, first), *others = ((name, f"{risk:.3f}") for name, risk in detector.risk_model.thresholds.items())
    details = ", ".join(f"{threshold} {name}" for name, threshold in others if threshold != first)
    return f"{first} ({details})" if details else first


def _render_settings(detector: FittedDetector) -> Iterator[Markup]:
    model, risk_model = detector.model, detector.risk_model
    rate, (first_group, *other_groups) = risk_model.requested_rate, risk_model.groups
    settings = {
        "model": model.name,
        "template": model.template,
        "fitted on": detector.state.provenance.describe(),
        "threshold": _format_threshold(detector),
        "requested false-alarm rate": f"{rate * 100:g}%" if rate else "none: the threshold is fixed",
        "assumed base rate": f"{risk_model.get_calibration(first_group).base_rate:.0%}",
    }
    names = {first_group: "weight"} | {name: f"weight {name}" for name in other_groups}
    weights = risk_model.weights.rename(columns=names)
    signals = {
        name: ", ".join(dict.fromkeys(s.kind for f in probe.features(model).values() for s in f.signals))
        for name, probe in detector.probes.items()
    }
    table = pd.DataFrame({"signals": pd.Series(signals), **weights}).reset_index(names="probe")
    caption = "Each probe reads its signals, and adds its score times its weight to the risk's log-odds."
    yield render_captioned("These settings determine the flags.", render_key_values(settings))
    yield render_captioned(caption, render_table(table))


def _render_evaluation(evaluation: Evaluation) -> Elements:
    caption = "How well each score detects hallucinated answers, with 95% intervals; higher is better."
    yield render_captioned(caption, render_table(format_metrics(evaluation.table), index=True))
    baselines = "; ".join(evaluation.baselines.values())
    terms = _METRIC_TERMS | {"baseline": f"a score that needs no probe ({baselines})."}
    yield markup.render_definitions(terms)
    yield from (evaluation.plot(), evaluation.plot_calibration())
    yield from (evaluation.plot_roc(), evaluation.plot_precision_recall())
    if evaluation.token_table is not None:
        caption = "How well the risk locates the hallucinated tokens, against a guess from their position."
        yield render_captioned(caption, render_table(format_metrics(evaluation.token_table), index=True))
    if evaluation.sentence_table is not None:
        caption = "How well the risk locates the hallucinated sentences, against text-only baselines."
        yield render_captioned(caption, render_table(format_metrics(evaluation.sentence_table), index=True))
    yield from map(evaluation.plot_by, islice(_find_categorical_columns(evaluation), _MAX_BREAKDOWNS))


def _find_categorical_columns(evaluation: Evaluation) -> Iterator[str]:
    """The examples' extra columns that have few values, at least two of them with both classes."""
    extra = evaluation.examples.to_pandas().drop(columns=list(FIELDS), errors="ignore").map(str)
    max_values = min(_MAX_CATEGORY_VALUES, len(extra) // 4)
    for name in extra:
        class_counts = evaluation.scores.hallucinated.groupby(extra[name]).nunique()
        if len(class_counts) <= max_values and (class_counts == 2).sum() > 1:
            yield name


def _create_probe_figures(detector: FittedDetector, evaluation: Evaluation | None) -> Elements:
    examples, scores = (evaluation.examples, evaluation.scores) if evaluation else (None, None)
    for probe in detector.probes.values():
        if isinstance(probe, FigureSource):
            yield from probe.create_figures(examples, scores)


def _render_red_flags(probe: RedFlagSource, labels: Labels | None) -> Elements:
    hallucinated = probe.get_red_flags(_RED_FLAG_COUNT, "hallucinated", "effect")
    truthful = probe.get_red_flags(_RED_FLAG_COUNT, "truthful", "effect")
    definition = "A red flag is a latent that is correlated with errors on the training questions."
    yield markup.render_tag("p", f"{definition} The correlation does not show that it causes them.")
    yield markup.render_definitions(cards.RED_FLAG_TERMS)
    yield plots.ranking(hallucinated, labels)
    yield plots.volcano(probe.table, labels)
    yield render_red_flag_table(hallucinated, labels)
    yield render_details("Latents that indicate truthful answers", render_red_flag_table(truthful, labels))
    yield render_details("Reconstruction quality of the dictionaries", render_dictionary_health(probe.health))
