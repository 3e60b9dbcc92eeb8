"""The `<think>` blocks of an answer, found in its text so that no tokenizer has to know the tags."""

import re

_MARKER = re.compile(r"</?think>|^[ \t]*```", re.MULTILINE)
_QUOTED_TAG = re.compile(r"""(?<=[`"'“‘])</?think>[`"'”’]|(?<=`)</?think>|</think>`(?!`)""")
# An opening tag starts a line or a sentence. In "<think> and </think> are tags", it is the subject.
_OPENING_TAG = re.compile(
    r"(?:^|(?<=[.!?>\ufeff]))[ \t]*+<think>(?! (?:and|or|is|tags?|blocks?|tokens?)\b"
    r"|(?:\.\.\.|…)</think> [a-z])",
    re.MULTILINE,
)
# A closing tag between words, as in "The </think> tag" or "It ends with </think>.", is part of a sentence.
_MENTIONED_CLOSING_TAG = re.compile(r"(?<=[\w,:] |.\()</think>(?: [a-z(]|[.,;:)]|\s*+\Z)|\A</think> [a-z]")


def find_thoughts(answer: str) -> list[tuple[int, int]]:
    """Return the `[start, end)` range of each thought block, with its tags.

    An unclosed block extends to the end. If the first tag is a closing one, the prompt opened the block, so
    it extends from the start. A tag in quotes, in code or in the middle of a sentence is ordinary text.
    """
    if "think>" not in answer:
        return []
    openings = {match.end() for match in _OPENING_TAG.finditer(answer)}
    blocks, start, is_in_code, is_first_tag = [], None, False, True
    for marker in _MARKER.finditer(answer):
        if marker[0].endswith("```"):
            is_in_code ^= start is None
        elif is_in_code or _QUOTED_TAG.match(answer, marker.start()):
            continue
        elif marker[0] == "<think>":
            is_first_tag = False
            if start is None and marker.end() in openings:
                start = marker.start()
        elif start is not None or (is_first_tag and not _MENTIONED_CLOSING_TAG.match(answer, marker.start())):
            blocks.append((start or 0, marker.end()))
            start, is_first_tag = None, False
    return blocks if start is None else [*blocks, (start, len(answer))]
