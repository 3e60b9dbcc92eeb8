"""`Detector`, the public interface to fitting, scoring, generation, persistence and figures."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import torch
from scipy.special import logit

from halluscope import plots
from halluscope.data import Example, Examples, build_example, load_examples, read_rows
from halluscope.data.builtin.general import split_general_source
from halluscope.detector import persistence, scoring, training
from halluscope.detector.calibration import describe_sample_shortfall
from halluscope.detector.detector import DetectorState, FittedDetector, ModelSignature, check_rates
from halluscope.detector.general import fit_general_state
from halluscope.detector.inputs import select_claims
from halluscope.detector.live import Live, require_notebook
from halluscope.detector.monitor import (
    Monitor,
    OnRisk,
    Pick,
    Step,
    abstain_if_risky,
    check_generation_options,
)
from halluscope.detector.result import Result
from halluscope.detector.risk_model import check_probe_names
from halluscope.detector.validation import evaluate_detector, merge_evaluations
from halluscope.errors import HalluscopeError, InputError
from halluscope.evaluation.evaluation import Evaluation
from halluscope.model import DEFAULT_MODEL, Feature, to_hooked_model
from halluscope.model.sampling import Sampler
from halluscope.plots import Figure, Labels
from halluscope.probes import (
    CentroidProbe,
    EntityProbe,
    LinearProbe,
    LookbackProbe,
    Probe,
    SteeringProbe,
    WindowProbe,
)
from halluscope.probes.protocols import find_probe, require_probe
from halluscope.probes.registry import ProbeSpec, resolve_probes
from halluscope.probes.spans import has_enough_spans
from halluscope.progress import track_progress
from halluscope.red_flags import Direction, Latent, Ranking
from halluscope.reporting.report import render_detector_card, render_unfitted_card, write_report
lazy from halluscope.reporting.widgets import Explorer

type Prompt = str | Example | Mapping[str, Any] | Sequence[Mapping[str, Any]]  # The last is a chat.


class Detector:
    """Fits probes on a model's activations, and combines them into a calibrated Risk Score.

    `false_alarm_rate`, `base_rate` and `span_threshold` are attributes that can be set without refitting.
    Every `examples` parameter accepts any source of `load_examples`. Every `labels` parameter maps a
    latent's index, or a (dictionary, index) pair, to a display name.

    Args:
        model: A `HookedModel`, or the first argument of its constructor.
        probes: Names, `Probe` objects or "all". Unless probes are listed, data with spans adds `window`,
            and the general set adds `window` and `entity`.
        sae: Dictionaries for the `sae` probe, as in `rank_latents`. The default is "general" if the model
            has it, and else one that is trained on the training answers.
        force_sae: Use a dictionary even if it fails the reconstruction check.
        false_alarm_rate: The maximum expected fraction of truthful answers that are flagged, or stopped.
        base_rate: The expected fraction of hallucinations in deployment. The default is that of training.
        span_threshold: The minimum token risk in a span.
        seed: The seed of the folds and of all training.

    Attributes:
        model: The `HookedModel`.
        base_rate: The expected fraction of hallucinations in deployment, or None for that of training.
        span_threshold: The minimum token risk in a span, or None for the trained one.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        probes: ProbeSpec = None,
        *,
        sae: Any = None,
        force_sae: bool = False,
        false_alarm_rate: float = 0.1,
        base_rate: float | None = None,
        span_threshold: float | None = None,
        seed: int = 0,
    ) -> None:
        check_rates(base_rate=base_rate)
        self._state: DetectorState | None = None
        self._signature: ModelSignature | None = None
        self.false_alarm_rate, self.base_rate = false_alarm_rate, base_rate
        self.span_threshold, self.seed = span_threshold, seed
        self._probe_templates = resolve_probes(probes, sae, force_sae)
        check_probe_names(probe.name for probe in self._probe_templates)
        self._auto_window = probes is None or probes == "all"
        self.model = to_hooked_model(model)

    @property
    def fitted_detector(self) -> FittedDetector:
        """An immutable snapshot of the fitted state and the current settings."""
        if self._state is None or self._signature is None:
            raise HalluscopeError("The detector is not fitted yet. Call `fit` first.")
        settings = self.false_alarm_rate, self.base_rate, self.span_threshold, self.seed, self._auto_window
        return FittedDetector(self.model, self._state, self._signature, *settings)

    @property
    def false_alarm_rate(self) -> float:
        """The maximum expected fraction of truthful answers that are flagged.

        Setting it undoes `set_threshold`. A rate that too few truthful answers support raises an error.
        """
        return self._false_alarm_rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        check_rates(false_alarm_rate=0 if rate is None else rate)
        if self._state:
            if shortfall := describe_sample_shortfall(self._state.risk_model.truthful_count, rate):
                raise InputError(f"{shortfall} Fit or calibrate on more answers first.")
            self._set_fixed_threshold(None)
        self._false_alarm_rate = float(rate)

    @property
    def requires_context(self) -> bool:
        """Whether input without a passage is refused. `fit` sets it if every training example has one."""
        return self.fitted_detector.state.requires_context

    @requires_context.setter
    def requires_context(self, is_required: bool) -> None:
        self._state = copy.replace(self.fitted_detector.state, requires_context=bool(is_required))

    @property
    def probes(self) -> dict[str, Any]:
        """The probes by name."""
        return dict(self._state.probes) if self._state else {p.name: p for p in self._probe_templates}

    @property
    def threshold(self) -> float:
        """The risk above which an answer is flagged."""
        return next(iter(self.fitted_detector.risk_model.thresholds.values()))

    @property
    def prompt_threshold(self) -> float:
        """The prompt risk above which `on_risk="abstain"` declines. It follows `false_alarm_rate`."""
        return self.fitted_detector.prompt_scorer.compute_threshold(self.false_alarm_rate)

    @property
    def validation(self) -> Evaluation | None:
        """The general set's evaluation on held-out domains. None after another fit, and after `load`."""
        return self.fitted_detector.state.validation

    @property
    def notice(self) -> str | None:
        """The reason why no answer can be flagged, or None."""
        return self.fitted_detector.notice

    @property
    def weights(self) -> pd.Series:
        """The change in the risk logit per unit of each probe's score."""
        return self.fitted_detector.risk_model.weights.iloc[:, 0].rename("weight")

    @property
    def identity(self) -> str:
        """A hash of everything that determines a score or a flag. Saving and loading preserve it."""
        return persistence.compute_identity(self.fitted_detector)

    def fit(self, examples: Any = "general") -> Self:
        """Fit the probes and the calibration. A failed fit changes nothing.

        Args:
            examples: The training set. Only the `steering` probe uses unlabelled rows. "general", alone or
                in a list of sources, is the built-in facts that this model knows, and its own answers.
        """
        has_general, others = split_general_source(examples)
        if has_general:
            examples = load_examples(others) if others else Examples()
        else:
            examples = load_examples(examples)
        with torch.inference_mode(False):  # Dictionaries and steering vectors are trained by gradients.
            self.model.get_weights_digest(verify=True)
            signature, rate = ModelSignature(self.model), self.false_alarm_rate
            if has_general:
                probes = self._create_probes(Examples()) + [WindowProbe(), EntityProbe()] * self._auto_window
                state = fit_general_state(self.model, signature, probes, examples, rate, self.seed)
            else:
                state, data, _, fold_ensembles = self._fit_probes(examples)
                fitted = FittedDetector(self.model, state, signature, rate)
                state = training.add_stop_samples(fitted, data.examples, data.folds, fold_ensembles)
        self._state, self._signature = state, signature
        return self._warn_if_cannot_flag()

    def needs(self, examples: Any) -> list[Feature]:
        """The features that `fit(examples)` extracts. Pass them to `model.extract` to fill the cache."""
        return training.get_training_features(self.model, self._create_probes(load_examples(examples)))

    def calibrate(self, examples: Any) -> Self:
        """Refit the calibration and the thresholds, but not the probes. A failed call changes nothing.

        Args:
            examples: Labelled examples. Those linked to the training set are ignored.
        """
        self._state = training.recalibrate_state(self.fitted_detector, load_examples(examples))
        return self

    def set_threshold(
        self, risk: float | None = None, *, precision: float | None = None, examples: Any = None
    ) -> Self:
        """Set the flag's threshold until the next `fit`, `calibrate` or change of `false_alarm_rate`.

        The thresholds of "stop" and "abstain" still follow `false_alarm_rate`.

        Args:
            risk: Flag the answers whose risk exceeds this.
            precision: Instead, take the lowest threshold at which this fraction of the flagged `examples`
                is hallucinated. On new answers the precision is approximate, and depends on the base rate.
            examples: Labelled examples for `precision`. Those linked to the training set are ignored, and
                the others no longer count as held out.
        """
        if risk is not None and precision is None and examples is None:
            check_rates(risk=risk)
            self._set_fixed_threshold(float(logit(risk)))
        elif risk is None and precision is not None and examples is not None:
            check_rates(precision=None if precision == 1 else precision)
            examples = load_examples(examples)
            self._state = training.fit_precision_threshold(self.fitted_detector, examples, precision)
        else:
            raise InputError("set_threshold requires either `risk`, or both `precision` and `examples`.")
        return self

    def score_prompt(self, question: Prompt, context: str | None = None) -> float:
        """The probability that the model will answer incorrectly, from the prompt's last token.

        Args:
            question: The question, or an `Example`, a row or a chat.
            context: The passage.
        """
        return self.fitted_detector.score_prompt(build_example(question, context=context, answered=False))

    def score(self, question: Prompt, answer: str | None = None, context: str | None = None) -> Result:
        """Score one answer.

        Args:
            question: The question, or an `Example`, a row or a chat, which may include the other two.
            answer: The text to score. It replaces an answer in `question`.
            context: The passage. It replaces a passage in `question`.
        """
        return scoring.compute_result(self.fitted_detector, build_example(question, answer, context))

    def score_many(
        self, examples: Any, *, errors: Literal["raise", "record"] = "raise", keep: bool = True
    ) -> pd.DataFrame:
        """A row for each example, in order: `risk`, `decision`, `flagged`, the probes' scores and more.

        Args:
            examples: The answers. The index of a DataFrame with one answer per row is preserved.
            errors: With "record", an invalid row gets a message in an `error` column and no scores.
            keep: Whether to use the model's feature cache.
        """
        detector = self.fitted_detector
        if errors == "raise":
            table = scoring.score_examples(detector, load_examples(examples, labelled=False), keep)
        elif errors == "record":
            table = scoring.score_recording_errors(detector, [row for _, row in read_rows(examples)], keep)
        else:
            raise InputError(f"errors must be 'raise' or 'record', got {errors!r}.")
        is_aligned = isinstance(examples, pd.DataFrame) and len(examples) == len(table)
        return table.set_axis(examples.index) if is_aligned else table

    def results(self, examples: Any) -> Iterator[Result]:
        """The full result of each of `examples`, in order, computed in batches."""
        return scoring.compute_results(self.fitted_detector, load_examples(examples, labelled=False))

    def evaluate(self, examples: Any) -> Evaluation:
        """Evaluate on the labelled `examples` that are held out from training and calibration."""
        return evaluate_detector(self.fitted_detector, load_examples(examples))

    def cross_validate(self, examples: Any, folds: int = 5) -> Evaluation:
        """Fit a copy without each fold, and evaluate it on that fold. This detector is unchanged.

        Args:
            examples: Labelled examples.
            folds: The number of folds.
        """
        examples, clone = load_examples(examples).select_labelled(), copy.copy(self)
        splits = examples.split_folds(folds, self.seed)
        clone._probe_templates, clone._auto_window = self._create_probes(examples), False
        clone._signature, evaluations = ModelSignature(self.model), []
        with torch.inference_mode(False):
            self.model.extract(select_claims(examples), clone.needs(examples))
            with track_progress(splits, name="Cross-validating", unit="fold") as progress:
                for train, test in progress:
                    clone._state = copy.replace(clone._fit_probes(train).state, requires_context=False)
                    evaluations.append(clone.evaluate(test))
        return merge_evaluations(evaluations)

    def red_flags(
        self, k: int = 20, *, direction: Direction = "hallucinated", by: str = "effect"
    ) -> pd.DataFrame:
        """The latents that are most correlated with the label on the training examples.

        Args:
            k: The number of rows.
            direction: The class that the latents indicate: "hallucinated" or "truthful".
            by: The statistic to rank by, as in `Ranking.top`, including "causal".
        """
        return self.fitted_detector.get_red_flags(k, direction, by)

    def ranking(self, examples: Any = None) -> Ranking:
        """The full ranking on `examples`. The default is the training set, which a loaded detector lacks."""
        return self.fitted_detector.get_ranking(examples)

    def latent(self, latent: int, dictionary: str | None = None, *, examples: Any = None) -> Latent:
        """One latent of `ranking(examples)`.

        Args:
            latent: Its index.
            dictionary: Its dictionary's name, if there are several.
            examples: As in `ranking`.
        """
        return self.ranking(examples).latent(latent, dictionary)

    def stream(
        self,
        question: Prompt,
        context: str | None = None,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_p: float | None = None,
        seed: int | None = None,
        suppress: Any = (),
    ) -> Iterator[Step]:
        """Generate an answer, and yield each token with its risks. The parameters are as in `generate`."""
        sampler = Sampler(temperature, top_p, seed)
        return self._create_monitor(question, context, max_new_tokens, sampler, suppress).stream()

    def generate(
        self,
        question: Prompt,
        context: str | None = None,
        max_new_tokens: int = 64,
        *,
        on_risk: OnRisk = "flag",
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        suppress: Any = (),
        chunks: int = 8,
        chunk_tokens: int = 8,
        pick: Pick = "risk",
        on_step: Callable[[Step], object] | None = None,
    ) -> Result:
        """Generate an answer and score it.

        Args:
            question: The question, or an `Example`, a row or a chat.
            context: The passage.
            max_new_tokens: The maximum length of the answer.
            on_risk: "flag" generates to the end, "stop" stops at the stop threshold, "resample"
                repeatedly keeps the best of several sampled chunks, and "abstain" answers "I don't know."
                if `score_prompt` exceeds `prompt_threshold`.
            temperature: The default is 0 (greedy), or 0.9 with "resample".
            top_p: The probability mass of nucleus sampling. The default is the checkpoint's, or 0.95 with
                "resample".
            seed: The seed of sampling.
            suppress: Latents to ablate: indices, (dictionary, index) pairs, or rows of `red_flags`.
            chunks: With "resample", the number of candidates.
            chunk_tokens: With "resample", the length of a candidate.
            pick: With "resample", keep the lowest "risk" or the highest "likelihood".
            on_step: Called with each `Step`.
        """
        check_generation_options(on_risk, pick, chunks, chunk_tokens)
        is_resampling = on_risk == "resample"
        if is_resampling:
            temperature, top_p = 0.9 if temperature is None else temperature, 0.95 if top_p is None else top_p
        sampler = Sampler(temperature or 0.0, top_p, seed)
        if on_risk == "abstain":
            prompt = build_example(question, context=context, answered=False)
            if abstention := abstain_if_risky(self.fitted_detector, prompt):
                return abstention
        is_stopping = on_risk == "stop"
        monitor = self._create_monitor(question, context, max_new_tokens, sampler, suppress, is_stopping)
        steps = monitor.resample(chunks, chunk_tokens, pick) if is_resampling else monitor.stream()
        return monitor.collect_result(steps, on_step)

    def watch(
        self, question: Prompt, context: str | None = None, max_new_tokens: int = 64, **options: Any
    ) -> Result:
        """`generate`, with the same parameters, and a notebook display that updates with each token."""
        live = Live(question if isinstance(question, str) else "", refresh_seconds=0.2)
        callbacks = list(filter(None, [live, options.pop("on_step", None)]))
        options["on_step"] = lambda step: [callback(step) for callback in callbacks]
        result = self.generate(question, context, max_new_tokens, **options)
        live.finish(result)
        return result

    def save(self, path: str | Path, *, overwrite: bool = False, include_examples: bool = False) -> None:
        """Write a checkpoint atomically.

        Args:
            path: A new or empty directory.
            overwrite: Replace a detector that is at `path`.
            include_examples: Also store the training questions and answers that illustrate the red flags.
        """
        persistence.save_detector(self.fitted_detector, path, overwrite, include_examples)

    def push_to_hub(self, repo_id: str, *, private: bool = True) -> str:
        """Upload a checkpoint and a model card, without training text or local paths, and return the URL.

        Args:
            repo_id: Such as "me/my-detector". A detector and a card that it already has are replaced.
            private: Create a private repository, and refuse an existing public one.
        """
        return persistence.push_detector(self.fitted_detector, repo_id, private)

    @classmethod
    def load(
        cls,
        path: str | Path,
        model: Any = None,
        *,
        probes: type[Probe] | Sequence[type[Probe]] = (),
        **options: Any,
    ) -> Self:
        """Load a checkpoint of any format. A model that does not match it is refused.

        Args:
            path: The directory that `save` wrote, "general" for a shipped detector, or a Hub id.
            model: The model, or its location. The default is the recorded one. It selects the "general" one.
            probes: The classes of any custom probes.
            options: Arguments of `HookedModel`, such as `device` and `dtype`.
        """
        custom_classes = probes if isinstance(probes, Sequence) else [probes]
        fitted = persistence.load_detector(path, model, custom_classes, options)
        return cls.from_fitted(fitted)._warn_if_cannot_flag()

    @classmethod
    def from_fitted(cls, fitted: FittedDetector) -> Self:
        """The inverse of `fitted_detector`, for a state that was assembled without `fit`."""
        detector = cls(fitted.model, list(fitted.probes.values()), **fitted.settings)
        detector._state, detector._signature = fitted.state, fitted.signature
        detector._auto_window = fitted.auto_window
        return detector

    def report(
        self, examples: Any = None, path: str | Path | None = None, *, labels: Labels | None = None
    ) -> Path:
        """Write a self-contained HTML report, and return its path.

        Args:
            examples: Held-out labelled examples, or their `Evaluation`. The default is `validation`.
            path: The output file. The default is `report.html`.
            labels: Display names of latents.
        """
        if isinstance(examples, str | Path) and str(examples).endswith(".html"):
            raise InputError(f"The first argument is the examples. Pass path={str(examples)!r}.")
        examples = self.validation if examples is None else examples
        evaluation = examples if isinstance(examples, Evaluation | None) else self.evaluate(examples)
        return write_report(self.fitted_detector, evaluation, path or "report.html", labels)

    def explore(self, examples: Any, *, sae: Any = None, labels: Labels | None = None) -> Explorer:
        """Widgets that lead from an editable answer to the latents that explain it, and to an intervention.

        Args:
            examples: The answers to list, and the held-out questions of an intervention.
            sae: Dictionaries to use in place of the detector's own, as in `rank_latents`.
            labels: Display names of latents.
        """
        require_notebook("ipywidgets")
        return Explorer(self.fitted_detector, load_examples(examples), labels, sae)

    def truth_direction(self, examples: Any) -> pd.DataFrame:
        """A row for each of `examples` and each centroid, with the `centroid` probe's score as `x`."""
        probe, examples = self._get_probe(CentroidProbe), load_examples(examples)
        return probe.build_projection_table(examples, self.score_many(examples))

    def plot_truth_direction(self, examples: Any) -> Figure:
        """A figure of `truth_direction(examples)`."""
        return plots.truth_direction(self.truth_direction(examples))

    def plot_layers(self) -> Figure:
        """AUROC by layer, from `probes["linear"].by_layer`."""
        return self._get_probe(LinearProbe).plot_layers()

    def plot_heads(self, value: str = "auroc", *, feature: str = "predicting") -> Figure:
        """A layer × head heatmap, from `probes["lookback"].heads`.

        Args:
            value: "auroc", "weight", "ratio" or "difference".
            feature: "predicting", "own" or "last".
        """
        return self._get_probe(LookbackProbe).plot_heads(value, feature)

    def plot_red_flags(
        self, k: int = 20, *, direction: Direction = "hallucinated", labels: Labels | None = None
    ) -> Figure:
        """A figure of `red_flags(k, direction=direction)`."""
        return plots.ranking(self.red_flags(k, direction=direction), labels)

    def plot_volcano(self, *, labels: Labels | None = None) -> Figure:
        """Every latent's effect and q-value, from `probes["sae"].table`."""
        return plots.volcano(require_probe(self.fitted_detector.red_flag_probe, "sae").table, labels)

    def plot_training(self) -> Figure:
        """The steering vector's training curve, from `probes["steering"].curve`."""
        return plots.training(self._get_probe(SteeringProbe).curve)

    def plot_sphere(self, examples: Any) -> Figure:
        """The final states of `examples` before and after steering, from `probes["steering"].sphere`."""
        return plots.sphere(self._get_probe(SteeringProbe).sphere(self.model, examples))

    def __repr__(self) -> str:
        status = f"threshold={self.threshold:.3f}" if self._state else "not fitted"
        return f"Detector({self.model.name!r}, probes={list(self.probes)}, {status})"

    def _repr_html_(self) -> str:
        if self._state is None:
            return render_unfitted_card(self.model, list(self.probes))
        return render_detector_card(self.fitted_detector)

    def _get_probe[P: Probe](self, probe_class: type[P]) -> P:
        return require_probe(find_probe(self.fitted_detector.probes, probe_class), probe_class.name)

    def _create_probes(self, examples: Examples) -> list[Probe]:
        probes = [probe.copy() for probe in self._probe_templates]
        if not self._auto_window:
            return probes
        probes = [probe for probe in probes if probe.name not in (WindowProbe.name, EntityProbe.name)]
        return [*probes, WindowProbe()] if has_enough_spans(examples) else probes

    def _fit_probes(self, examples: Examples) -> training.FitResult:
        return training.fit_state(self.model, self._create_probes(examples), examples, self.seed)

    def _set_fixed_threshold(self, risk_logit: float | None) -> None:
        fitted = self.fitted_detector
        risk_model = fitted.risk_model.with_fixed_threshold(risk_logit)
        self._state = copy.replace(fitted.state, risk_model=risk_model)

    def _warn_if_cannot_flag(self) -> Self:
        if notice := self.notice:
            warnings.warn(notice, stacklevel=3)
        return self

    def _create_monitor(
        self,
        question: Prompt,
        context: str | None,
        max_new_tokens: int,
        sampler: Sampler,
        suppress: Any,
        is_stopping: bool = False,
    ) -> Monitor:
        detector, example = self.fitted_detector, build_example(question, context=context, answered=False)
        hooks = []
        if suppress is not None and (not isinstance(suppress, Sized) or len(suppress)):
            hooks = require_probe(detector.red_flag_probe, "sae").build_ablation_hooks(suppress)
        return Monitor(detector, example, max_new_tokens, sampler, hooks, is_stopping)
