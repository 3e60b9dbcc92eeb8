"""Word-level comparison of an answer with reference answers, or with other answers."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

_ARTICLES = {"a", "an", "the"}
_FUNCTION_WORD_TEXT = """about also am and answer approximately are around as at be been being but by called
    can considered could did do does during for from had has have he her his i in into is it its known located
    me my name named of often on or our s she so that their them there these they this those to typically
    usually was we were when where which who whose will with would you your"""
_FUNCTION_WORDS = _ARTICLES | set(_FUNCTION_WORD_TEXT.split())
_NEGATION = re.compile(
    r"\b(?:no|not|never|none|nothing|nobody|nowhere|neither|nor|cannot)\b|n['’]t\b", re.IGNORECASE
)
# These match the end of the words before a mention, and the start of those after it.
_DENIED_BEFORE = re.compile(
    r"(?:\bno|\b(?:not|never|neither|nor|cannot|rather than|instead of)"
    r"(?: (?:a|an|the|in|on|at|by|from|to|of|be|been|it|s|is|was|think|believe|actually|really|\w+ed"
    r"|written|made|born|found|built))*)$"
)
_DENIED_AFTER = re.compile(r"(?:is|was|are|were) (?:not (?:the|it|correct|right)|wrong|incorrect)\b")

# Accents of alphabetic scripts, and the optional vowel points of Hebrew and Arabic.
_ACCENTS = re.compile(r"[\u0300-\u036f\u05b0-\u05bd\u064b-\u0652]")
# Vowel signs and tone marks are part of a word, although `\w` excludes them.
_MARKS = "".join(c for c in map(chr, range(0x900, 0x1800)) if unicodedata.category(c).startswith("M"))
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul do not delimit words, so each character is one word.
_UNSPACED = re.compile(
    rf"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3][{_MARKS}]*"
)
_MINUS = re.compile(r"[−–](?=\d)")
_JOINER = re.compile(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d)\.0+(?!\.?\d)")  # 1,000 U.S. 2.0
_TOKEN = re.compile(
    rf"""(?<!\w)-?\d+(?:\.\d+)*(?!\w)        # a number with its sign and decimals: 5 is not in -5 or 3.5
    | \b(?:[a-z]|ab)(?:[+\#♯♭]+|-(?=[.,;]|$))(?!\w)  # C++, C#, AB-
    | [\w{_MARKS}]+
    | [,;:.!?]                               # a clause boundary""",
    re.VERBOSE,
)
_BOUNDARIES = set(",;:.!?")

_UNIT_TEXT = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_ORDINAL_TEXT = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
    thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""
_UNITS = _UNIT_TEXT.split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBERS = {word: n for n, word in enumerate(_UNITS)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_SUFFIXES = {1: "st", 2: "nd", 3: "rd"}
_ORDINALS = {word: f"{n}{_SUFFIXES.get(n, 'th')}" for n, word in enumerate(_ORDINAL_TEXT.split(), 1)}
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_UNITS[1:10])}))?|{'|'.join(_UNITS)})\b"
_BELOW_1000 = rf"{_BELOW_100}(?: hundred\b(?: (?:and )?{_BELOW_100})?)?"
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_NUMBER_PHRASE = re.compile(  # "one of", "no one" and "the one" are pronouns.
    rf"\b(?!one of\b)(?<!\bno )(?<!\bthe (?=one\b)){_BELOW_1000}(?: {_SCALE}(?: (?:and )?{_BELOW_1000})?)*"
)
_SCALED_DIGITS = re.compile(rf"(?<![\w.])(\d+(?:\.\d+)?) ({_SCALE})")


def matches(answer: str, references: str | Iterable[str]) -> bool:
    """Return whether the answer states one of the references, as whole words.

    Case, accents, punctuation and articles are ignored, and English number words equal their digits.
    A paraphrase does not match, and neither does a denial such as "It is not Paris".

    Args:
        answer: The text to test.
        references: One correct answer, or several alternatives.
    """
    tokens = _tokenize(answer)
    references = [references] if isinstance(references, str) else references
    return any(
        not _is_denied(tokens, start, end)
        for reference in references
        for start, end in _find_mentions(tokens, reference)
    )


def has_negation(text: str) -> bool:
    """Return whether `text` contains an English negation word."""
    return bool(_NEGATION.search(text))


def extract_content_words(text: str) -> list[str]:
    """Return the normalized words of `text` in order, without English function words."""
    return [token for token in _tokenize(text) if token not in _FUNCTION_WORDS and token not in _BOUNDARIES]


def _find_mentions(tokens: list[str], reference: str) -> Iterator[tuple[int, int]]:
    """Yield the token range of each occurrence of `reference`."""
    expected = [token for token in _tokenize(reference) if token not in _BOUNDARIES]
    indices = [index for index, token in enumerate(tokens) if token not in _BOUNDARIES]
    if set(expected) <= _ARTICLES:  # Option "A" must be the whole answer, since most sentences contain it.
        if expected and expected == [tokens[index] for index in indices]:
            yield indices[0], indices[-1] + 1
        return
    has_letter_a = expected[-1] == "a" or re.search(r"\w\s+A\b", reference)  # As in "vitamin A".
    ignored = _ARTICLES - {"a"} if has_letter_a else _ARTICLES
    content = [token for token in expected if token not in ignored]
    indices = [index for index in indices if tokens[index] not in ignored]
    for offset, start in enumerate(indices):
        window = indices[offset : offset + len(content)]
        # The leading "A" of "A minor" is optional like an article, but "D minor" replaces it.
        is_replaced = expected[0] == "a" and start > 0 and re.fullmatch(r"[b-h][#♯♭]?", tokens[start - 1])
        if [tokens[index] for index in window] == content and not is_replaced:
            yield start, window[-1] + 1


def _is_denied(tokens: list[str], start: int, end: int) -> bool:
    before, after = " ".join(tokens[max(0, start - 8) : start]), " ".join(tokens[end : end + 3])
    return bool(_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after))


def _tokenize(text: str) -> list[str]:
    """Split `text` into normalized words and clause boundaries."""
    text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()))
    text = re.sub(r"n['’]t\b", " not", " ".join(_MINUS.sub("-", text).split()))
    text = _SCALED_DIGITS.sub(lambda m: f"{float(m[1]) * _SCALES[m[2]]:.0f}", _JOINER.sub("", text))
    text = _NUMBER_PHRASE.sub(lambda match: str(_parse_number(match[0])), text)
    return [_ORDINALS.get(token, token) for token in _TOKEN.findall(_UNSPACED.sub(r" \g<0> ", text))]


def _parse_number(phrase: str) -> int:
    total = group = 0
    for word in re.split(r"[ -]", phrase):
        if word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group = group * 100 if word == "hundred" else group + _NUMBERS.get(word, 0)
    return total + group
