"""Examples that even a random model can tell apart: a wrong answer usually has a word of its own."""

from dataclasses import replace

import numpy as np

from halluscope import Example, Examples

WORDS = [
    "the",
    "capital",
    "city",
    "river",
    "book",
    "author",
    "word",
    "people",
    "country",
    "answer",
    "passage",
    "language",
]
TELL = "zzzzzz"


def examples(questions=40, answers=4, *, seed=0, spans=False, noise=0.1, shuffled=False):
    rng, rows = np.random.default_rng(seed), []
    for number in range(questions):
        question = f"What is {' '.join(rng.choice(WORDS, 2))} {seed}-{number}?"
        for index in range(answers):
            wrong, words = index % 2 == 1, rng.choice(WORDS, rng.integers(3, 9)).tolist()
            marked = None
            if wrong != (not spans and rng.random() < noise):
                word_index = int(rng.integers(len(words)))
                words[word_index] = TELL
                start = len(" ".join([*words[:word_index], ""]))
                marked = ((start, start + len(TELL)),)
            rows.append(
                Example(
                    question,
                    " ".join(words),
                    hallucinated=bool(rng.random() < 0.5) if shuffled else wrong,
                    spans=(marked or ()) if spans else None,
                    extra={"parity": "odd" if number % 2 else "even"},
                )
            )
    return Examples(rows)


def minimal_pairs(questions=40, *, seed=0):
    """Two answers to each question, which differ in one annotated word."""
    rows = []
    for wrong in examples(questions, 2, seed=seed, spans=True)[1::2]:
        rows += [
            replace(wrong, answer=wrong.answer.replace(TELL, "city"), hallucinated=False, spans=()),
            wrong,
        ]
    return Examples(rows)
