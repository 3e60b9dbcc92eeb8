"""A probe trained on windows of tokens, from examples with annotated spans."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from torch import Tensor
from torch.nn.functional import avg_pool1d

from halluscope.errors import InputError
from halluscope.model import Feature, HookedModel, Reducer, Signal, Window
from halluscope.probes import spans
from halluscope.probes.base import OutOfFoldResult, Scores, TrainingSet, Values, get_middle_layers
from halluscope.probes.logistic import LogisticProbe
from halluscope.probes.pooling import SoftWindow
from halluscope.probes.protocols import TokenValues
from halluscope.probes.solver import LogisticFits, Matrix, Targets, cross_fit

type TokenVector = Float[Tensor, " token"]
type LayerValues = Float[Tensor, "token layer unit"]
type Inputs = dict[str, LayerValues]


class _Block(NamedTuple):
    """Inputs with a regression of their own, whose standardized logit has a fixed `share` of the total."""

    names: tuple[str, ...]
    penalty: float
    share: float


# In one joint regression, the residual stream would outweigh the few inputs that transfer best.
_BLOCKS = (
    _Block(("resid_post", "likelihood"), penalty=0.1, share=1.0),
    _Block(("unmatched_resid_post",), penalty=0.35, share=0.7),
    _Block(("unmatched",), penalty=0.02, share=1.0),
    _Block(("lookback", "lookback_own"), penalty=0.06, share=0.3),
)
_WIDTHS = (1, 3, 7, 13, 21)
_BATCH_TOKENS = 4096


class WindowProbe(LogisticProbe):
    """Logistic regressions over windows of tokens, on activations and on the overlap with the context.

    Args:
        size: The number of tokens in a training window.
        width: The number of tokens in a scored window.
        temperature: An answer's score is a soft maximum over its windows, in which their risks accumulate.
            At 0 it is the maximum. The unit is one standard deviation of a window's logit.

    Attributes:
        smoothing_widths: A token's logit is averaged over windows of these widths around it.
        requires_context: Whether training omitted the answers without a passage, since none had a span.
        smoothed_platt: The slope and intercept that calibrate a smoothed logit.
        token_platt: The slope and intercept that calibrate a single token's logit.
        span_threshold: The token risk with the best out-of-fold F1.
    """

    name = "window"
    is_transferable = True
    config_keys = (
        *("size", "temperature", "layers", "lookback_layers"),
        *("width", "smoothing_widths", "requires_context"),
    )
    state_keys = ("weight", "bias", "smoothed_platt", "token_platt", "span_threshold")
    layers: list[int]
    lookback_layers: list[int]
    smoothing_widths: list[int]
    requires_context: bool
    smoothed_platt: list[float]
    token_platt: list[float]
    span_threshold: float

    def __init__(self, size: int = 8, *, width: int = 13, temperature: float = 0.25) -> None:
        if min(size, width) < 1:
            raise InputError(f"size and width must be at least 1, got {size} and {width}.")
        if not 0 <= temperature < np.inf:
            raise InputError(f"temperature must be finite and at least 0, got {temperature}.")
        self.size, self.width, self.temperature = size, width, temperature

    def get_training_features(self, model: HookedModel) -> Sequence[Feature]:
        return [Feature(signal, None) for signal in _create_signals(*_select_layers(model))]

    def features(self, model: HookedModel) -> dict[str, Feature]:
        """Each token's logit, split by head and by layer."""
        heads = range(model.n_heads)
        labels = [{"layer": layer, "head": head} for layer in self.lookback_layers for head in heads]
        labels += [{}, *({"layer": layer} for layer in self.layers)]
        signals = _create_signals(self.layers, self.lookback_layers)
        transform = partial(_compute_logit_parts, self.weight)
        return {"evidence": Feature(signals, self._create_reducer(), transform, labels)}

    def score(self, values: Values) -> Scores:
        return values["evidence"].sum(1) + self.bias

    def compute_token_risks(self, values: TokenValues, *, smooth: bool = True) -> Float[np.ndarray, " token"]:
        logits = self.score(dict(values))
        slope, intercept = self.smoothed_platt if smooth else self.token_platt
        logits = _smooth_logits(logits, self.smoothing_widths) if smooth else logits
        return expit(slope * logits.double().numpy() + intercept)

    def cross_fit(self, data: TrainingSet) -> OutOfFoldResult:
        if not spans.has_enough_spans(data.examples):
            raise InputError(
                f"The window probe needs `spans` on at least {spans.MIN_ANNOTATED_QUESTIONS} questions."
            )
        self.layers, self.lookback_layers = _select_layers(data.model)
        omitted = [example for example in data.examples if not example.has_context]
        self.requires_context = bool(omitted) and not any(example.spans for example in omitted)
        targets = {
            row: torch.from_numpy(labels).float()
            for row, (example, text) in enumerate(zip(data.examples, data.features.tokens, strict=True))
            if (labels := spans.get_token_labels(example, text)) is not None
            and (example.has_context or not self.requires_context)
        }
        annotated = data.take(np.array(list(targets)))
        windows = [self._pool_windows(_flatten_inputs(inputs)) for inputs in self._iterate_inputs(annotated)]
        window_targets = torch.cat([self._pool_windows(target[:, None])[:, 0] for target in targets.values()])
        window_folds = np.repeat(annotated.folds, [len(x) for x in windows])
        first_inputs = next(self._iterate_inputs(data.take(np.arange(1))))
        shapes = {name: x.shape[1:] for name, x in first_inputs.items()}
        fits = _fit_blocks(torch.cat(windows).to(data.model.device), window_targets, window_folds, shapes)

        # A fold with no annotated answer is absent from all fits, so the fit on all data holds it out.
        fit_indices = np.minimum(data.folds, len(fits.bias) - 1)
        logits = [
            _flatten_inputs(inputs) @ fits.weight[index] + fits.bias[index]
            for inputs, index in zip(self._iterate_inputs(data), fit_indices, strict=True)
        ]
        self._calibrate_tokens([logits[row] for row in targets], torch.cat(list(targets.values())))
        reducer = self._create_reducer()
        scores = torch.cat([reducer(answer[:, None]) for answer in logits])
        return OutOfFoldResult(self.set_fold_weights(fits, shapes), scores)

    def _create_reducer(self) -> Reducer:
        return SoftWindow(self.width, self.temperature) if self.temperature else Window(self.width)

    def _calibrate_tokens(self, logits: Sequence[TokenVector], labels: TokenVector) -> None:
        candidates = {width: [width // 3 | 1, width, 2 * width - 1] for width in _WIDTHS}
        smoothed = {
            width: torch.cat([_smooth_logits(answer, widths) for answer in logits])
            for width, widths in candidates.items()
        }
        best = max(_WIDTHS, key=lambda width: average_precision_score(labels, smoothed[width]))
        self.smoothing_widths = candidates[best]
        self.token_platt = _fit_platt_scaling(smoothed[1], labels)
        self.smoothed_platt = _fit_platt_scaling(smoothed[best], labels)
        slope, intercept = self.smoothed_platt
        risks = expit(slope * smoothed[best].numpy() + intercept)
        self.span_threshold = spans.find_best_f1_threshold(risks, labels.numpy())

    def _iterate_inputs(self, data: TrainingSet) -> Iterator[Inputs]:
        features = self.get_training_features(data.model)
        for batch in data.features.split_batches(_BATCH_TOKENS):
            signals = [batch[feature].split(batch.lengths.tolist()) for feature in features]
            yield from map(_create_inputs, *signals, strict=True)

    def _pool_windows(self, x: Float[Tensor, "token feature"]) -> Float[Tensor, "window feature"]:
        """Means over disjoint windows. Sliding windows cost more and add little information."""
        window_count = max(1, round(len(x) / self.size))
        return torch.stack([window.mean(0) for window in x.tensor_split(window_count)])


def _select_layers(model: HookedModel) -> tuple[list[int], list[int]]:
    """Return the layers of `resid_post`, and those of the lookback ratios."""
    return get_middle_layers(model)[:2], list(model.architecture.lookback_layers)


def _create_signals(layers: Sequence[int], lookback_layers: Sequence[int]) -> tuple[Signal, ...]:
    ratios = Signal("lookback", lookback_layers), Signal("lookback_own", lookback_layers)
    return *ratios, Signal("likelihood"), Signal("overlap"), Signal("resid_post", layers)


def _create_inputs(*signals: LayerValues) -> Inputs:
    """Return the inputs in the order of `_BLOCKS`. The arguments are those of `_create_signals`."""
    lookback, lookback_own, likelihood, overlap, resid = signals
    is_unmatched, is_first_use = 1 - overlap[..., :-1], 1 - overlap[..., -1:]
    return {
        "resid_post": resid,
        "likelihood": likelihood,
        "unmatched_resid_post": is_unmatched[..., :1] * resid,
        "unmatched": torch.cat([is_unmatched, is_unmatched * is_first_use], dim=-1),
        "lookback": lookback,
        "lookback_own": lookback_own,
    }


def _flatten_inputs(inputs: Inputs) -> Float[Tensor, "token feature"]:
    return torch.cat([x.flatten(1) for x in inputs.values()], dim=1)


def _fit_blocks(
    x: Matrix, y: Targets, folds: Int[np.ndarray, " example"], shapes: Mapping[str, torch.Size]
) -> LogisticFits:
    """Return the blocks' weighted sum, scaled so that its out-of-fold logits have unit variance."""
    sizes = [sum(shapes[name].numel() for name in block.names) for block in _BLOCKS]
    fits = [
        cross_fit(part.contiguous(), y, folds, [block.penalty * len(x) / part.shape[1]])
        for block, part in zip(_BLOCKS, x.split(sizes, dim=1), strict=True)
    ]
    held_out = torch.stack([fit.held_out for fit in fits])
    scales = torch.tensor([block.share for block in _BLOCKS]) / held_out.std(1).clamp(min=1e-6)
    scales /= (scales @ held_out).std().clamp(min=1e-6)
    weight = torch.cat([scale * fit.weight for scale, fit in zip(scales, fits, strict=True)], dim=1)
    bias = scales @ (torch.stack([fit.bias for fit in fits]) - held_out.mean(1, keepdim=True))
    return LogisticFits(weight, bias, 0.0, scales @ (held_out - held_out.mean(1, keepdim=True)))


def _compute_logit_parts(
    weights: Mapping[str, Float[Tensor, "layer unit"]], *signals: LayerValues
) -> Float[Tensor, "token part"]:
    terms = {name: x * weights[name] for name, x in _create_inputs(*signals).items()}
    by_head = (terms["lookback"] + terms["lookback_own"]).flatten(1)
    by_layer = (terms["resid_post"] + terms["unmatched_resid_post"]).sum(-1)
    return torch.cat([by_head, terms["likelihood"].sum(-1) + terms["unmatched"].sum(-1), by_layer], dim=1)


def _smooth_logits(logits: TokenVector, widths: Sequence[int]) -> TokenVector:
    means = [avg_pool1d(logits[None], width, 1, width // 2, count_include_pad=False) for width in widths]
    return torch.cat(means).mean(0)


def _fit_platt_scaling(logits: TokenVector, labels: TokenVector) -> list[float]:
    if labels.all():
        raise InputError("Token calibration requires both classes; every token label is 1.")
    fit = LogisticRegression().fit(logits[:, None], labels)
    return [max(float(fit.coef_[0, 0]), 1e-3), float(fit.intercept_[0])]
