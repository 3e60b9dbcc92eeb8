"""Properties of answer tokens, from which descriptions of latents are built."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from halluscope.data import Examples, has_negation
from halluscope.data.matching import extract_content_words
from halluscope.model import Feature, Features, Signal

type Mask = Bool[np.ndarray, " token"]

PROPERTY_FEATURES = (Feature(Signal("likelihood"), None), Feature(Signal("overlap"), None))
# Each boolean column, with its wording in a label. A label starts with a kind.
KIND_PHRASES = {
    "number": "a number",
    "name": "a name",
    "negation": "a negation",
    "content_word": "a content word",
    "function_word": "a function word",
    "punctuation": "punctuation",
    "whitespace": "whitespace",
    "sentence_boundary": "the end of a sentence",
}
PROPERTY_PHRASES = KIND_PHRASES | {
    "absent_from_passage": "absent from the passage",
    "absent_from_prompt": "absent from the prompt",
    "in_prompt": "found in the prompt",
    "copied_phrase": "continuing a phrase of the prompt",
    "new_phrase": "in wording that the passage lacks",
    "repeated": "repeated in the answer",
    "surprising": "surprising",
    "predictable": "predictable",
    "unpredictable": "not predictable",
    "uncertain": "where the model is uncertain",
    "word_start": "starting a word",
    "word_continuation": "continuing a word",
    "word_end": "ending a word",
    "sentence_start": "starting a sentence",
    "sentence_end": "ending a sentence",
    "early_in_sentence": "early in a sentence",
    "late_in_sentence": "past a sentence's first words",
    "first_sentence": "in the first sentence",
    "later_sentence": "after the first sentence",
    "after_number": "after a number",
    "after_name": "after a name",
    "after_function_word": "after a function word",
    "after_punctuation": "after punctuation",
    "after_surprise": "after a surprising token",
    "negated": "in a negated sentence",
    "with_passage": "in an answer with a passage",
    "without_passage": "in an answer without a passage",
}
_SURPRISING_NATS, _PREDICTABLE_NATS, _UNCERTAIN_NATS = 4, 1, 3
_EARLY_WORD_COUNT = 4
_NUMBER_WORD = re.compile(
    r"two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen|hundred|thousand|[mb]illion"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)


def compute_token_properties(examples: Examples, features: Features) -> pd.DataFrame:
    """One row for each answer token. `features` must have `PROPERTY_FEATURES`.

    The columns are the keys of `PROPERTY_PHRASES`, `surprisal` and `entropy` in nats, the token's `text`,
    and `token` and `previous_token`, which are that text stripped and in lowercase.
    """
    texts = pd.Categorical(
        [
            example.answer[start:end]
            for example, tokens in zip(examples, features.tokens, strict=True)
            for start, end in tokens.offsets.tolist()
        ]
    )
    is_first = np.zeros(len(texts), dtype=bool)
    is_first[features.lengths.cumsum() - features.lengths] = True
    is_last = np.roll(is_first, -1)

    def match_text(predicate: Callable[[str], object]) -> Mask:
        return np.array([bool(predicate(text)) for text in texts.categories])[texts.codes]

    def get_previous(mask: Mask) -> Mask:
        return np.roll(mask, 1) & ~is_first

    def get_next(mask: Mask) -> Mask:
        return np.roll(mask, -1) & ~is_last

    # A token with part of a character has no text.
    is_word = match_text(lambda text: not text or any(map(str.isalnum, text)))
    is_continuation = match_text(re.compile(r"\w|\Z").match) & get_previous(
        match_text(lambda text: not text or text[-1].isalnum())
    )
    is_word_start, is_word_end = is_word & ~is_continuation, is_word & ~get_next(is_continuation)
    is_whole_word, is_space = is_word_start & is_word_end, match_text(str.isspace)
    is_boundary = match_text(lambda text: "\n" in text) | (
        match_text(re.compile(r"[.!?。]\W*$").search) & ~get_next(match_text(re.compile(r"\d").match))
    )
    starts_sentence = is_first | get_previous(is_boundary)
    word_number = _count_since(is_word_start, starts_sentence)
    is_capitalized = match_text(lambda text: text.lstrip()[:1].isupper() and text.strip() != "I")
    is_name = is_word & (is_capitalized & (word_number > 1))[_find_last_index(~is_continuation)]
    is_number = match_text(re.compile(r"\d").search)
    is_number |= is_whole_word & match_text(lambda text: _NUMBER_WORD.fullmatch(text.strip().lower()))
    is_negation = is_whole_word & match_text(lambda text: has_negation(text) or text in ("'t", "’t"))
    is_function_word = is_whole_word & ~match_text(extract_content_words)
    is_punctuation = ~is_word & ~is_space
    is_later_sentence = _count_since(starts_sentence, is_first) > 1

    likelihood, overlap = (features[feature][:, 0].numpy().T for feature in PROPERTY_FEATURES)
    (surprisal, entropy), (in_prompt, is_copied, *_, is_repeated) = likelihood, overlap > 0
    has_passage = np.repeat([example.has_context for example in examples], features.lengths)
    codes, vocabulary = pd.factorize(pd.Index([text.strip().lower() or text for text in texts.categories]))
    codes = codes[texts.codes]
    return pd.DataFrame(
        {
            "text": texts,
            "token": pd.Categorical.from_codes(codes, vocabulary),
            "previous_token": pd.Categorical.from_codes(
                np.where(is_first, -1, np.roll(codes, 1)), vocabulary
            ),
            "surprisal": surprisal,
            "entropy": entropy,
            "number": is_number,
            "name": is_name,
            "negation": is_negation,
            "content_word": is_word & ~is_function_word,
            "function_word": is_function_word,
            "punctuation": is_punctuation,
            "whitespace": is_space,
            "sentence_boundary": is_boundary,
            "absent_from_passage": has_passage & ~in_prompt,
            "absent_from_prompt": ~in_prompt,
            "in_prompt": in_prompt,
            "copied_phrase": is_copied,
            "new_phrase": has_passage & ~is_copied,
            "repeated": is_repeated,
            "surprising": surprisal > _SURPRISING_NATS,
            "predictable": surprisal < _PREDICTABLE_NATS,
            "unpredictable": surprisal >= _PREDICTABLE_NATS,
            "uncertain": entropy > _UNCERTAIN_NATS,
            "word_start": is_word_start,
            "word_continuation": is_continuation,
            "word_end": is_word_end,
            "sentence_start": is_word & (word_number == 1),
            "sentence_end": is_word & (is_last | get_next(is_boundary)),
            "early_in_sentence": word_number <= _EARLY_WORD_COUNT,
            "late_in_sentence": word_number > _EARLY_WORD_COUNT,
            "first_sentence": ~is_later_sentence,
            "later_sentence": is_later_sentence,
            "after_number": get_previous(is_number),
            "after_name": get_previous(is_name),
            "after_function_word": get_previous(is_function_word),
            "after_punctuation": get_previous(is_punctuation),
            "after_surprise": get_previous(surprisal > _SURPRISING_NATS),
            "negated": _count_since(is_negation, starts_sentence) > 0,
            "with_passage": has_passage,
            "without_passage": ~has_passage,
        }
    )


def _find_last_index(mask: Mask) -> Int[np.ndarray, " token"]:
    """For each token, the last index up to its own at which `mask` is true."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), 0))


def _count_since(mask: Mask, is_start: Mask) -> Int[np.ndarray, " token"]:
    """A cumulative count of `mask` that restarts wherever `is_start` is true."""
    counts = mask.cumsum()
    return counts - (counts - mask)[_find_last_index(is_start)]
