"""A pretrained network that scores each token, and tells contradictions from unsupported additions."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import avg_pool1d

from halluscope.model import Feature, HookedModel, Last, Signal
from halluscope.probes.base import Probe, Scores, TrainingSet, Values
from halluscope.probes.pooling import SoftWindow
from halluscope.probes.protocols import TokenValues

SPAN_KINDS = ("contradiction", "unsupported")
SMOOTHING_WIDTHS = (1, 5, 13, 31)


class MLPProbe(Probe):
    """One hidden layer on each token's signals. An answer's score is the log-sum-exp of its tokens' logits.

    The recipe in `examples/pretraining` trains it, and `fit` leaves it unchanged.

    Attributes:
        signals: The kind and the layers of each input signal.
        weights: The input's `mean` and `std`, and the weight and bias of the `hidden` and `output` layers.
            The outputs are the token's logit, then one logit for each of `SPAN_KINDS`. `span_weight` and
            `span_bias` map the outputs' moving averages to each kind's calibrated log-odds.
        span_threshold: The token risk with the best out-of-fold character F1.
    """

    name = "mlp"
    is_transferable = True
    config_keys = ("signals",)
    state_keys = ("weights", "span_threshold")

    def __init__(
        self,
        signals: Sequence[tuple[str, list[int] | None]],
        weights: dict[str, Tensor],
        span_threshold: float,
    ) -> None:
        self.signals, self.weights, self.span_threshold = list(signals), weights, span_threshold

    def features(self, model: HookedModel) -> dict[str, Feature]:
        signals = tuple(Signal(kind, layers) for kind, layers in self.signals)
        labels: list[dict] = [{}]
        for kind, layers in self.signals:
            heads = range(model.n_heads) if kind.startswith("lookback") else [None]
            labels += (
                [{"layer": layer, "head": head} for layer in layers for head in heads] if layers else [{}]
            )
        return {
            "logit": Feature(signals, SoftWindow(1, 1.0), self._split_logits, labels),
            "outputs": Feature(signals, Last(), self._compute_outputs),
        }

    def fit(self, data: TrainingSet) -> None:
        pass

    def score(self, values: Values) -> Scores:
        return values["logit"].sum(1)

    def compute_token_risks(self, values: TokenValues, *, smooth: bool = True) -> Float[np.ndarray, " token"]:
        return 1 - (1 - self.compute_kind_risks(values, smooth=smooth)).prod(1)

    def compute_kind_risks(
        self, values: TokenValues, *, smooth: bool = True
    ) -> Float[np.ndarray, "token kind"]:
        """Each token's probability of being an error of each of `SPAN_KINDS`."""
        outputs, weights = values["outputs"], self._float_weights
        logits = (
            smooth_outputs(outputs) @ weights["span_weight"] + weights["span_bias"]
            if smooth
            else outputs[:, 1:]
        )
        return logits.double().sigmoid().numpy()

    @cached_property
    def _float_weights(self) -> dict[str, Tensor]:
        return {name: weight.float() for name, weight in self.weights.items()}

    def _compute_hidden(
        self, signals: Sequence[Float[Tensor, "token layer unit"]]
    ) -> tuple[Float[Tensor, "token input"], Float[Tensor, "token hidden"]]:
        weights = self._float_weights
        inputs = (torch.cat([signal.flatten(1) for signal in signals], dim=1) - weights["mean"]) / weights[
            "std"
        ]
        return inputs, torch.addmm(weights["hidden_bias"], inputs, weights["hidden_weight"]).relu()

    def _compute_outputs(self, *signals: Float[Tensor, "token layer unit"]) -> Float[Tensor, "token output"]:
        weights = self._float_weights
        return torch.addmm(weights["output_bias"], self._compute_hidden(signals)[1], weights["output_weight"])

    def _split_logits(self, *signals: Float[Tensor, "token layer unit"]) -> Float[Tensor, "token part"]:
        """The biases' part, then gradient × input by layer and head. With ReLU, they sum to the logit."""
        weights, (inputs, hidden) = self._float_weights, self._compute_hidden(signals)
        hidden_gradients = (hidden > 0) * weights["output_weight"][:, 0]
        terms = inputs * (hidden_gradients @ weights["hidden_weight"].T)
        parts = [(hidden_gradients @ weights["hidden_bias"] + weights["output_bias"][0])[:, None]]
        blocks = terms.split([signal.shape[1:].numel() for signal in signals], dim=1)
        for (kind, _), signal, block in zip(self.signals, signals, blocks, strict=True):
            parts.append(block if kind.startswith("lookback") else block.view(signal.shape).sum(-1))
        return torch.cat(parts, dim=1)


def smooth_outputs(outputs: Float[Tensor, "token output"]) -> Float[Tensor, "token width_output"]:
    """One answer's outputs, averaged over the window of each of `SMOOTHING_WIDTHS` around each token."""
    means = [
        avg_pool1d(outputs.T, width, 1, width // 2, count_include_pad=False) for width in SMOOTHING_WIDTHS
    ]
    return torch.cat(means).T
