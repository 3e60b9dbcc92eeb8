"""The activations above which a red flag is unusual for a truthful answer of a given length."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from halluscope.sae.encoding import Activations

# The columns of a table of the red flags in one answer.
FIRED_DTYPES = {
    "dictionary": str, "latent": int, "label": str, "position": int, "activation": float, "percentile": float,
    "effect": float, "q_value": float, "shortcut": bool, "label_score": float, "supervised": bool,
}  # fmt: skip
FIRED_COLUMNS = list(FIRED_DTYPES)
# The expected flag count of a truthful answer. It is below 1 to allow for a shift in the data.
_FALSE_FLAG_BUDGET = 0.7
_MAX_FALSE_FLAG_RATE = 0.1  # of one flag
_LENGTHS = 2 ** np.arange(17)


def fit_activation_thresholds(
    activations: Activations, is_truthful: Bool[np.ndarray, " example"], flags: pd.DataFrame
) -> Float[np.ndarray, "log2_length flag"]:
    """Thresholds for answers of 1, 2, 4, ... tokens. `flags` are rows of the ranking of `activations`.

    This is a Bonferroni correction over flags and tokens, in which a flag's share of the budget is
    proportional to its squared effect. Short answers can have denser activations than the pooled tokens, so
    a threshold is also at least the same quantile of the peaks of truthful answers of about that length.
    """
    columns, squared_effects = flags.index.to_numpy(), flags.effect.to_numpy(float) ** 2
    rates = np.minimum(_FALSE_FLAG_BUDGET * squared_effects / squared_effects.sum(), _MAX_FALSE_FLAG_RATE)
    tokens, peaks = activations.tokens[:, columns].tocsc(), activations.pooled[:, columns].toarray()
    is_truthful_token = is_truthful[activations.example_indices]
    buckets = np.log2(activations.lengths).round().astype(int).clip(max=len(_LENGTHS) - 1)
    thresholds = np.zeros((len(_LENGTHS), len(flags)), dtype=np.float32)
    for index, rate in enumerate(rates):
        values = tokens[:, [index]].toarray()[:, 0]
        allowed_counts = is_truthful_token.sum() * rate / _LENGTHS
        # Beyond the largest truthful activation, the tail is extrapolated as exponential.
        tail = values[values != 0].std() * np.log(1 / allowed_counts).clip(0)
        column = _get_order_statistics(values[is_truthful_token], allowed_counts) + tail
        for bucket in np.unique(buckets[is_truthful]):
            bucket_peaks = peaks[is_truthful & (buckets == bucket), index]
            peak_threshold = _get_order_statistics(bucket_peaks, len(bucket_peaks) * rate)
            column[bucket] = max(column[bucket], peak_threshold)
        thresholds[:, index] = np.maximum.accumulate(column).clip(0)
    return thresholds


def interpolate_thresholds(
    thresholds: Float[np.ndarray, "log2_length flag"], answer_length: int
) -> Float[np.ndarray, " flag"]:
    """The thresholds for `answer_length` tokens. The last row applies to all longer answers."""
    index = min(np.log2(max(answer_length, 1)), len(thresholds) - 1)
    lower, upper = thresholds[int(index)], thresholds[int(np.ceil(index))]
    return lower + index % 1 * (upper - lower)


def _get_order_statistics(values: Float[np.ndarray, " value"], ranks: np.ndarray | float) -> np.ndarray:
    """The value of each descending rank. A new value exceeds rank r with probability r / (count + 1)."""
    return np.sort(values)[-np.maximum(ranks, 1).astype(int)]
