"""Minimal pairs: a right and a wrong answer to one prompt, which differ only in the marked spans.

The text in `corpus/` is model-written and model-labelled. Its contents are fictional, and half of
its statements are deliberately reversed, so it is no source of medical, legal or other facts.

`generate_pairs` expands that corpus. `edit_passages` and `edit_answers` apply rule-based edits to text
that the caller supplies; their labels are heuristic and noisier. Every edit has two versions, and either
is the source with equal probability, so the wording of a contradiction does not predict its label.

A row has `question`, `context`, `history`, `answer`, `hallucinated`, `spans` ([start, end) character
offsets), `span_kinds`, `error_kind` (shared by both rows of a pair), `task`, `group` (the source
document: split by it) and `pair`. `count` is always a number of rows, two for each pair.
"""

from .edits import edit_answers, edit_passages
from .generate import generate_pairs
from .styles import restyle_row

__all__ = ["edit_answers", "edit_passages", "generate_pairs", "restyle_row"]
