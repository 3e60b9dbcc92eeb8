"""The observations, labels and covariates of the ranking's regression."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from halluscope.data import Examples, has_negation, is_refusal
from halluscope.data.splits import factorize
from halluscope.errors import InputError
from halluscope.model import Features
from halluscope.red_flags.statistics import Design
from halluscope.sae.validation import require_choice

Unit = Literal["token", "answer"]
type Mask = Bool[np.ndarray, " token"]

_TOPIC_COLUMNS = ("task", "category", "source")
_MIN_LOCATED_GROUPS = 5
_MAX_DIFFERING_TOKENS = 8  # in each answer of a minimal pair
_MAX_PARTNERS = 16  # truthful answers that a hallucinated one is compared with


def build_design(
    examples: Examples, features: Features, adjust_for: Sequence[str], unit: Unit | None = None
) -> Design:
    """By default the unit is the token if at least half of the errors are located, and else the answer."""
    require_choice("unit", unit, (*get_args(Unit), None))
    covariates = {
        "length": np.stack([features.lengths, np.log(features.lengths)], axis=1),
        "negation": np.array([[has_negation(example.answer)] for example in examples], dtype=float),
        "refusal": np.array([[is_refusal(example.answer)] for example in examples], dtype=float),
    }
    for column in [adjust_for] if isinstance(adjust_for, str) else adjust_for:
        name = f"{column}_column" if column in (*covariates, "tokens", "position") else column
        covariates[name] = _encode_covariate(examples, column)
    labels, group_ids, topics = examples.labels, examples.group_ids, _get_topics(examples)
    by_answer = Design(labels, examples.question_ids, group_ids, covariates, topics)
    if unit == "answer":
        return by_answer

    # Statements have no prompt, so the variants of one statement are identified by their group.
    prompt_ids = factorize(
        example.group if example.group and not (example.question or example.has_context) else question_id
        for example, question_id in zip(examples, examples.question_ids.tolist(), strict=True)
    )
    segments = _find_segments(examples, features, prompt_ids)
    located = [row for row, is_error in segments if is_error]
    if len(set(group_ids[located])) < _MIN_LOCATED_GROUPS or (not unit and 2 * len(located) < labels.sum()):
        if unit:
            raise InputError(
                f"unit='token' requires spans or minimal pairs in at least {_MIN_LOCATED_GROUPS} questions, "
                f"got {len(set(group_ids[located]))}."
            )
        return by_answer
    rows, segment_labels = np.array(list(segments)).T
    positions = [np.flatnonzero(mask) for mask in segments.values()]
    sizes, starts = np.array(list(map(len, positions))), features.lengths.cumsum() - features.lengths
    flat_positions, offsets = np.concatenate(positions), np.r_[0, sizes.cumsum()]
    cells = np.repeat(1 / sizes, sizes), flat_positions + np.repeat(starts[rows], sizes), offsets
    averaging_matrix = sparse.csr_array(cells, (len(rows), features.lengths.sum()), dtype=np.float32)
    covariates = {name: values[rows] for name, values in covariates.items()}
    covariates["position"] = (np.add.reduceat(np.log1p(flat_positions), offsets[:-1]) / sizes)[:, None]
    labels, topics = segment_labels.astype(float), [topic[rows] for topic in topics]
    return Design(labels, prompt_ids[rows], group_ids[rows], covariates, topics, averaging_matrix)


def _find_segments(
    examples: Examples, features: Features, prompt_ids: Int[np.ndarray, " example"]
) -> dict[tuple[int, bool], Mask]:
    """The tokens to compare, by example index and by whether they are errors.

    In a minimal pair, the control is the truthful answer's differing tokens, which have the same role in the
    sentence. For other spans, it is the unmarked tokens of the answers to that prompt.
    """
    ids = [text.ids.numpy()[text.answer_start :] for text in features.tokens]
    truthful_rows = defaultdict(list)
    segments: dict[tuple[int, bool], Mask] = {}
    for row in np.flatnonzero(examples.labels == 0).tolist():
        truthful_rows[prompt_ids[row]].append(row)
    for row in np.flatnonzero(examples.labels == 1).tolist():
        partners = sorted(truthful_rows[prompt_ids[row]], key=lambda other: abs(other - row))[:_MAX_PARTNERS]
        pairs = [(other, masks) for other in partners if (masks := _find_difference(ids[row], ids[other]))]
        (starts, ends), spans = features.tokens[row].offsets.T, np.reshape(examples[row].spans or (), (-1, 2))
        is_marked = ((starts < spans[:, 1:]) & (ends > spans[:, :1])).any(0)
        if pairs:
            other, (is_different, is_control) = min(pairs, key=lambda pair: np.concatenate(pair[1]).sum())
            segments[row, True] = is_marked if is_marked.any() else is_different
            segments[other, False] = segments.get((other, False), False) | is_control
        elif is_marked.any():
            segments[row, True], segments[row, False] = is_marked, ~is_marked
    for rows in truthful_rows.values():
        if not any((row, False) in segments for row in rows):
            segments |= {(row, False): np.ones(len(ids[row]), dtype=bool) for row in rows}
    return {key: mask for key, mask in segments.items() if mask.any()}


def _find_difference(first: Int[np.ndarray, " first"], second: Int[np.ndarray, " second"]) -> list[Mask]:
    """Each answer's tokens between the common prefix and suffix. Empty unless they are a minimal pair."""
    shorter, longer = sorted([len(first), len(second)])
    prefix = int(np.argmax(np.append(first[:shorter] != second[:shorter], True)))
    suffix = int(np.argmax(np.append(first[::-1][:shorter] != second[::-1][:shorter], True)))
    shared_count = min(prefix + suffix, shorter)
    if shared_count < 2 or not 0 < longer - shared_count <= min(_MAX_DIFFERING_TOKENS, 2 * shared_count):
        return []
    if shared_count == shorter:  # An insertion: include an adjacent token, so that neither side is empty.
        prefix = min(prefix, shorter - 1)
        suffix = shorter - prefix - 1
    positions = [np.arange(len(ids)) for ids in (first, second)]
    return [(indices >= prefix) & (indices < len(indices) - suffix) for indices in positions]


def _get_topics(examples: Examples) -> list[np.ndarray]:
    """Each partition of the examples by a topic column or by input file, as names. "" is no topic."""
    partitions = [[str(example.extra.get(name) or "") for example in examples] for name in _TOPIC_COLUMNS]
    paths = pd.Categorical([example.where.partition(" of ")[2] for example in examples])
    partitions.append(np.array([PurePath(path).name for path in paths.categories])[paths.codes].tolist())
    return [np.array(names, dtype=object) for names in partitions if len(set(names)) > 1]


def _encode_covariate(examples: Examples, column: str) -> Float[np.ndarray, "example column"]:
    """A numeric column as its centered value and a missing indicator; any other as one-hot."""
    if not any(column in example.extra for example in examples):
        raise InputError(f"adjust_for includes {column!r}, but the examples have no such column.")
    values = pd.Series([example.extra.get(column) for example in examples], dtype=object)
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    if numbers.notna().equals(values.notna()):
        return np.stack([(numbers - numbers.mean()).fillna(0), numbers.isna()], axis=1)
    return pd.get_dummies(values.map(str)).to_numpy(float)
