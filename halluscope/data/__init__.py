"""Examples, their splits, and the readers and writer for users' files. Nothing here depends on a model."""

from halluscope.data.claims import is_refusal
from halluscope.data.dataset import Examples
from halluscope.data.example import Example, check_example
from halluscope.data.io.loading import (
    InputRow,
    Question,
    build_example,
    load_examples,
    load_questions,
    read_rows,
)
from halluscope.data.io.writer import RowWriter
from halluscope.data.matching import has_negation, matches

__all__ = [
    "Example",
    "Examples",
    "InputRow",
    "Question",
    "RowWriter",
    "build_example",
    "check_example",
    "has_negation",
    "is_refusal",
    "load_examples",
    "load_questions",
    "matches",
    "read_rows",
]
