"""The `<think>` blocks of an answer, found in its text so that no tokenizer has to know the tags."""

import re

_MARKER = re.compile(r"</?think>|^[ \t]*```", re.MULTILINE)
_QUOTED_TAG = re.compile(r"""(?<=[`"'“‘])</?think>[`"'”’]|(?<=`)</?think>|</think>`(?!`)""")
_SENTENCE_INITIAL_TAG = re.compile(r"(?:^|(?<=[.!?>\ufeff]))[ \t]*+<think>", re.MULTILINE)
# These are words of a sentence, as in "<think> opens the block" and "It ends with </think>."
_MENTIONED_OPENING_TAG = re.compile(r"<think>(?: [a-z(]|(?:\.\.\.|…)</think> [a-z])")
_MENTIONED_CLOSING_TAG = re.compile(
    r"(?<=[\w,:] |.\()</think>(?: [a-z(]|[.,;:)]|\s*+\Z)|(?:\A|(?<=\.\.\.)|(?<=…))</think> [a-z]"
)


def find_thoughts(answer: str) -> list[tuple[int, int]]:
    """Return the `[start, end)` range of each thought block, with its tags.

    An unclosed block extends to the end. If the first tag is a closing one, the prompt opened the block, so
    it extends from the start. A tag in quotes, in code or in the middle of a sentence is ordinary text.
    """
    if "think>" not in answer:
        return []
    opening_ends = {match.end() for match in _SENTENCE_INITIAL_TAG.finditer(answer)}
    blocks = []
    start: int | None = 0
    # A tentative block counts only if a closing tag that is not a mere mention ends it.
    is_tentative, is_in_code = True, False
    for marker in _MARKER.finditer(answer):
        is_in_thought = start is not None and not is_tentative
        if is_in_code or marker[0].endswith("```"):
            is_in_code ^= marker[0].endswith("```") and not is_in_thought
        elif _QUOTED_TAG.match(answer, marker.start()):
            continue
        elif marker[0] == "</think>":
            if start is not None and (
                is_in_thought or not _MENTIONED_CLOSING_TAG.match(answer, marker.start())
            ):
                blocks.append((start, marker.end()))
            start = None
        elif not is_in_thought:
            start = marker.start() if marker.end() in opening_ends else None
            is_tentative = bool(_MENTIONED_OPENING_TAG.match(answer, marker.start()))
    return blocks if start is None or is_tentative else [*blocks, (start, len(answer))]
