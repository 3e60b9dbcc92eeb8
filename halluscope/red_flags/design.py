"""The observations, labels and covariates of the ranking's regression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from halluscope.data import Examples, has_negation, is_refusal
from halluscope.errors import InputError
from halluscope.model import Features
from halluscope.red_flags.statistics import Design


def build_design(examples: Examples, features: Features, adjust_for: Sequence[str]) -> Design:
    covariates = {
        "length": np.stack([features.lengths, np.log(features.lengths)], axis=1),
        "negation": np.array([[has_negation(example.answer)] for example in examples], dtype=float),
        "refusal": np.array([[is_refusal(example.answer)] for example in examples], dtype=float),
    }
    for column in [adjust_for] if isinstance(adjust_for, str) else adjust_for:
        name = f"{column}_column" if column in (*covariates, "tokens") else column
        covariates[name] = _encode_covariate(examples, column)
    return Design(examples.labels, examples.question_ids, examples.group_ids, covariates)


def _encode_covariate(examples: Examples, column: str) -> Float[np.ndarray, "example column"]:
    """A numeric column as its centered value and a missing indicator; any other as one-hot."""
    if not any(column in example.extra for example in examples):
        raise InputError(f"adjust_for includes {column!r}, but the examples have no such column.")
    values = pd.Series([example.extra.get(column) for example in examples], dtype=object)
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    if numbers.notna().equals(values.notna()):
        return np.stack([(numbers - numbers.mean()).fillna(0), numbers.isna()], axis=1)
    return pd.get_dummies(values.map(str)).to_numpy(float)
