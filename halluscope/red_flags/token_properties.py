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
# The columns that can start a label.
_WORD_KINDS = ("a number", "a name", "a negation", "a content word", "a function word")
KIND_COLUMNS = (*_WORD_KINDS, "punctuation", "whitespace", "the end of a sentence")
_SURPRISING_NATS, _PREDICTABLE_NATS, _UNCERTAIN_NATS = 4, 1, 3
_EARLY_WORD_COUNT = 4
_NUMBER_WORD = re.compile(
    r"two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen|hundred|thousand|[mb]illion"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)


def compute_token_properties(examples: Examples, features: Features) -> pd.DataFrame:
    """One row for each answer token. `features` must have `PROPERTY_FEATURES`.

    Each boolean column is named by its wording in a label. The others are the token's `text`, and `token`
    and `previous_token`, which are that text stripped and in lowercase.
    """
    answers = [(e.answer, text.offsets.tolist()) for e, text in zip(examples, features.tokens, strict=True)]
    texts = pd.Categorical([answer[start:end] for answer, offsets in answers for start, end in offsets])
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
    ends_in_word = match_text(lambda text: not text or text[-1].isalnum())
    is_continuation = match_text(re.compile(r"\w|\Z").match) & get_previous(ends_in_word)
    is_word_start, is_word_end = is_word & ~is_continuation, is_word & ~get_next(is_continuation)
    is_whole_word, is_space = is_word_start & is_word_end, match_text(str.isspace)
    is_terminator = match_text(re.compile(r"[.!?。]\W*$").search)
    precedes_digit = get_next(match_text(re.compile(r"\d").match))
    is_boundary = match_text(lambda text: "\n" in text) | (is_terminator & ~precedes_digit)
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
    previous_codes = np.where(is_first, -1, np.roll(codes, 1))
    return pd.DataFrame(
        {
            "text": texts,
            "token": pd.Categorical.from_codes(codes, vocabulary),
            "previous_token": pd.Categorical.from_codes(previous_codes, vocabulary),
            "a number": is_number,
            "a name": is_name,
            "a negation": is_negation,
            "a content word": is_word & ~is_function_word,
            "a function word": is_function_word,
            "punctuation": is_punctuation,
            "whitespace": is_space,
            "the end of a sentence": is_boundary,
            "absent from the passage": has_passage & ~in_prompt,
            "absent from the prompt": ~in_prompt,
            "found in the prompt": in_prompt,
            "continuing a phrase of the prompt": is_copied,
            "in wording that the passage lacks": has_passage & ~is_copied,
            "repeated in the answer": is_repeated,
            "surprising": surprisal > _SURPRISING_NATS,
            "predictable": surprisal < _PREDICTABLE_NATS,
            "not predictable": surprisal >= _PREDICTABLE_NATS,
            "where the model is uncertain": entropy > _UNCERTAIN_NATS,
            "starting a word": is_word_start,
            "continuing a word": is_continuation,
            "ending a word": is_word_end,
            "starting a sentence": is_word & (word_number == 1),
            "ending a sentence": is_word & (is_last | get_next(is_boundary)),
            "early in a sentence": word_number <= _EARLY_WORD_COUNT,
            "past a sentence's first words": word_number > _EARLY_WORD_COUNT,
            "in the first sentence": ~is_later_sentence,
            "after the first sentence": is_later_sentence,
            "after a number": get_previous(is_number),
            "after a name": get_previous(is_name),
            "after a function word": get_previous(is_function_word),
            "after punctuation": get_previous(is_punctuation),
            "after a surprising token": get_previous(surprisal > _SURPRISING_NATS),
            "in a negated sentence": _count_since(is_negation, starts_sentence) > 0,
            "in an answer with a passage": has_passage,
            "in an answer without a passage": ~has_passage,
        }
    )


def _find_last_index(mask: Mask) -> Int[np.ndarray, " token"]:
    """For each token, the last index up to its own at which `mask` is true."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), 0))


def _count_since(mask: Mask, is_start: Mask) -> Int[np.ndarray, " token"]:
    """A cumulative count of `mask` that restarts wherever `is_start` is true."""
    counts = mask.cumsum()
    return counts - (counts - mask)[_find_last_index(is_start)]
