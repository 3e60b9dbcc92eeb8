"""Agreement among several answers to one question."""

import re
from collections.abc import Callable, Sequence

from halluscope.data.matching import extract_content_words

type Equivalence = Callable[[str, str, str], bool]  # (question, first answer, second answer)

_SENTENCE_END = re.compile(r"(?<=[\w)\"”]{3}[.!?])\s+(?=[A-Z])|\n")


def share_content_words(question: str, first: str, second: str) -> bool:
    """Return whether two answers agree, by the content words of their first sentences that `question` lacks.

    They agree if more than half of the smaller set of words is in the other.
    """
    question_words = set(extract_content_words(question))
    words = [set(extract_content_words(_SENTENCE_END.split(text.strip())[0])) for text in (first, second)]
    smaller, larger = sorted((each - question_words for each in words), key=len)
    if not smaller:  # The question lists the options, as in "Which is larger, Mars or Venus?"
        return words[0] == words[1]
    return len(smaller & larger) > len(smaller) / 2


def compute_disagreement(question: str, answers: Sequence[str], equivalent: Equivalence) -> list[float]:
    """Return, for each of at least two answers, the fraction of the others that are not equivalent to it."""
    return [
        sum(not equivalent(question, answer, other) for other in [*answers[:index], *answers[index + 1 :]])
        / (len(answers) - 1)
        for index, answer in enumerate(answers)
    ]
