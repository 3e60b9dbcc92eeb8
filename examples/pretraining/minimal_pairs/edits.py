"""Rule-based minimal pairs from prose and answers that the caller supplies.

An edit replaces words in an answer sentence and in the source sentence that supports it. The original and
the edited source are used equally often, so an unnatural edit is as often right as wrong.
"""

import random
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .pairs import PLACEHOLDERS, Alternatives, Contrast, collect_rows
from .phrases import ATTRIBUTIONS, SUMMARY_REQUESTS, TOPIC_QUESTIONS
from .styles import apply_replacements, find_sentences, sample_style
from .values import MONTHS, NEGATION, NUMBER_WORDS


def parse_word_pairs(text: str) -> dict[str, str]:
    pairs = [item.replace("_", " ").split("/") for item in text.split()]
    return {second: first for first, second in pairs} | dict(pairs)


ANTONYMS = parse_word_pairs("""
before/after rose/fell increased/decreased increase/decrease increases/decreases
increasing/decreasing at_least/at_most more_than/less_than higher/lower highest/lowest largest/smallest
larger/smaller large/small won/lost wins/loses winning/losing victory/defeat north/south east/west
northern/southern eastern/western above/below earlier/later early/late oldest/youngest older/younger
longest/shortest longer/shorter best/worst better/worse maximum/minimum majority/minority accepted/rejected
supported/opposed supports/opposes allowed/forbidden bought/sold imports/exports opened/closed began/ended
success/failure successful/unsuccessful strong/weak stronger/weaker positive/negative inside/outside
internal/external always/never often/rarely legal/illegal possible/impossible likely/unlikely
able/unable included/excluded includes/excludes public/private male/female men/women father/mother
son/daughter brother/sister husband/wife summer/winter hot/cold faster/slower cheap/expensive easy/difficult
profit/loss guilty/innocent convicted/acquitted confirmed/denied agreed/refused praised/criticized
improved/worsened permanent/temporary direct/indirect directly/indirectly urban/rural rich/poor high/low
ancient/modern senior/junior major/minor popular/unpopular safe/dangerous first/last joined/quit
expanded/shrank morning/evening wet/dry heavy/lightweight similar/different""")
UNITS = parse_word_pairs("""days/weeks months/years hours/minutes miles/kilometres feet/metres million/billion
km/miles kg/pounds meters/yards inches/centimeters acres/hectares cups/tablespoons""")
SYNONYMS = parse_word_pairs("""approximately/roughly began/started however/nevertheless whilst/while
often/frequently mainly/primarily located/situated bought/purchased large/big largest/biggest
built/constructed famous/well-known usually/typically chiefly/mostly
film/movie died/passed_away although/though almost/nearly
shows/demonstrates founded/established entire/whole originally/initially""")
STOP_WORDS = set(
    str.split("""
    the a an and or but of in on at to for with by from as is are was were be been has have had it its
    this that these those he she they his her their not which who also will would can could there we you
    i
""")
)
AUXILIARY = re.compile(
    r"\b(is|are|was|were|will|would|should|could|can|(?:has|have|had)(?=(?: not)? (?:been|\w+ed)\b))"
    r"( not)?(?= (?!not\b|only\b|also\b|no\b)[a-z])"
)
NUMBER = re.compile(r"(?<![\w.,:/–-])\d+(?:,\d{3})*(?:\.\d+)?(?![\w:/–-]|[.,]\d)")
NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}(?: [A-Z][a-z]+)*(?![\w-]|\.? [A-Z]| of )")
CALENDAR_WORDS = [MONTHS, ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]]
KIND_WEIGHTS = {
    "negation": 2,
    "direction": 5,
    "unit": 3,
    "number": 1,
    "other_value": 2,
    "entity": 1.5,
    "role": 2,
}
MIN_SENTENCE_OVERLAP = 0.45


@dataclass
class Substitution:
    """Replaces each key of `mapping`, which occurs once in the answer sentence and once in its source."""

    kind: str
    mapping: dict[str, str]


def compile_terms(terms: Iterable[str]) -> re.Pattern:
    alternatives = "|".join(map(re.escape, sorted(terms, key=len, reverse=True)))
    return re.compile(rf"(?<![\w-])(?<!\d[.,])(?:{alternatives})(?![\w-]|[.,]\d|['’]t)")


ANTONYM_PATTERN, UNIT_PATTERN, SYNONYM_PATTERN = map(compile_terms, (ANTONYMS, UNITS, SYNONYMS))


def split_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in find_sentences(text)]


def extract_stems(text: str) -> set[str]:
    return {word[:5] for word in re.findall(r"\w+", text.lower()) if word not in STOP_WORDS}


def classify_number(text: str) -> tuple[bool, int]:
    return bool(re.fullmatch(r"1[5-9]\d\d|20\d\d", text)), len(text)


def classify_name(name: str, context: str) -> tuple[int, bool, bool, bool]:
    """Approximate the entity type by word count, locative preposition, article and demonym suffix."""
    is_location = any(f" {preposition} {name}" in context for preposition in ("in", "near", "at"))
    return name.count(" "), is_location, f"the {name}" in context, name.endswith(("an", "ish", "ese", "ch"))


def perturb_number(text: str, rng: random.Random) -> str:
    if classify_number(text)[0]:
        return str(int(text) + rng.choice([-11, -7, -4, -2, -1, 1, 2, 3, 5]))
    index = rng.choice([match.start() for match in re.finditer(r"\d", text)][:2])
    return (
        text[:index] + rng.choice([digit for digit in "23456789" if digit != text[index]]) + text[index + 1 :]
    )


def are_coordinated(first: str, second: str, text: str) -> bool:
    """Whether the terms can be items of one list, in which an exchange preserves the meaning."""
    separator = r"(?:[^.;]{0,40}(?:,| and| or))(?: the)? "
    pairs = ((first, second), (second, first))
    return any(re.search(re.escape(left) + separator + re.escape(right), text) for left, right in pairs)


def find_substitutions(sentence: str, context: str, rng: random.Random) -> Iterator[Substitution]:
    for word in ANTONYM_PATTERN.findall(sentence):
        if ANTONYMS[word] not in sentence:
            yield Substitution("direction", {word: ANTONYMS[word]})
    for match in UNIT_PATTERN.finditer(sentence):
        if re.search(rf"(\d|{'|'.join(NUMBER_WORDS)}) $", sentence[: match.start()]):
            yield Substitution("unit", {match[0]: UNITS[match[0]]})
    for match in AUXILIARY.finditer(sentence):
        if match[2]:
            yield Substitution("negation", {match[0]: match[1]})
        elif not NEGATION.search(sentence):
            yield Substitution("negation", {match[0]: "cannot" if match[0] == "can" else f"{match[0]} not"})
    for number in NUMBER.findall(sentence):
        yield Substitution("number", {number: perturb_number(number, rng)})
        others = [
            other
            for other in NUMBER.findall(context)
            if other != number and classify_number(other) == classify_number(number)
        ]
        if others and not are_coordinated(number, other := rng.choice(others), context):
            yield Substitution("other_value", {number: other, other: number})
    for words in (*CALENDAR_WORDS, NUMBER_WORDS[2:]):
        for word in words:
            if f" {word} " in sentence:
                yield Substitution("number", {word: rng.choice([other for other in words if other != word])})
    names = [
        name
        for name in dict.fromkeys(NAME.findall(context))
        if name.lower() not in context and not any(name in words for words in CALENDAR_WORDS)
    ]
    for name in (name for name in names if name in sentence):
        if name not in NAME.findall(f"a {sentence}"):
            continue  # only a part of a longer name
        # Names that share a word often denote one entity.
        others = [
            other
            for other in names
            if not extract_stems(name) & extract_stems(other)
            and classify_name(name, context) == classify_name(other, context)
        ]
        if others and not are_coordinated(name, other := rng.choice(others), context):
            yield Substitution("role" if other in sentence else "entity", {name: other, other: name})


def sample_edit(
    sentence: str, context: str, alternatives: Alternatives, rng: random.Random
) -> tuple[str, str, Substitution] | None:
    """Return the sentence's template, the edited context and the substitution, or None if none is safe."""
    stems = extract_stems(sentence)
    if len(stems) < 3:
        return None
    sources = sorted(split_sentences(context), key=lambda text: -len(stems & extract_stems(text)))
    if not sources or len(stems & extract_stems(sources[0])) < MIN_SENTENCE_OVERLAP * len(stems):
        return None
    source, candidates = sources[0], {}
    for substitution in find_substitutions(sentence, context, rng):
        term = next(iter(substitution.mapping))
        pattern = compile_terms([term])
        matches = [list(pattern.finditer(text)) for text in (sentence, source)]
        if any(len(found) != 1 for found in matches):
            continue
        if substitution.kind == "role" and len(set(compile_terms(substitution.mapping).findall(source))) < 2:
            continue
        if substitution.kind == "negation":
            # The auxiliary must govern the same predicate in both sentences.
            if len({tuple(match.string[match.end() :].split()[:2]) for [match] in matches}) > 1:
                continue
        elif len(substitution.mapping) == 1 and len(pattern.findall(context)) > 1:
            continue  # another sentence would still support the original
        candidates.setdefault(substitution.kind, []).append(substitution)
    # Most sentences admit only a negation, which would otherwise be most of the rows.
    if not candidates or (list(candidates) == ["negation"] and rng.random() < 0.6):
        return None
    kind = rng.choices(list(candidates), [KIND_WEIGHTS[kind] for kind in candidates])[0]
    substitution = rng.choice(candidates[kind])
    mapping, pattern = substitution.mapping, compile_terms(substitution.mapping)
    if len(mapping) == 2:
        edited = pattern.sub(lambda match: mapping[match[0]], context)
    else:
        edited = context.replace(source, pattern.sub(lambda match: mapping[match[0]], source))
    template = pattern.sub(lambda match: alternatives.add_texts(match[0], mapping[match[0]]), sentence)
    return template, edited, substitution


def rewrite_sentence(sentence: str, rng: random.Random) -> str:
    """Paraphrase lightly: remove a parenthesis, move an opening phrase, substitute synonyms."""
    if rng.random() < 0.7:
        sentence = re.sub(rf" \([^(){PLACEHOLDERS}]*\)", "", sentence)
    opening = re.fullmatch(r"((?:In|On|During|After|Since|By) [^,]{3,40}), ([a-zA-Z][^,;]+)\.", sentence)
    if opening and rng.random() < 0.7:
        phrase, clause = opening.groups()
        sentence = f"{clause[0].upper()}{clause[1:]} {phrase[0].lower()}{phrase[1:]}."
    sentence = SYNONYM_PATTERN.sub(
        lambda match: SYNONYMS[match[0]] if rng.random() < 0.7 else match[0], sentence
    )
    if sentence.split()[0].lower() in STOP_WORDS - {"i"} and rng.random() < 0.2:
        attribution = rng.choice(ATTRIBUTIONS).format(rng.choice(["passage", "text", "article"]))
        sentence = attribution + sentence[0].lower() + sentence[1:]
    return sentence


def restyle_template(template: str, rng: random.Random) -> str:
    return apply_replacements(template, sample_style(template, find_sentences(template), rng))


def compute_group(context: str) -> str:
    return f"passage/{zlib.crc32(context.encode()):08x}"


def sample_passage_contrast(passage: str, rng: random.Random) -> Contrast | None:
    sentences = [text for text in split_sentences(passage) if 30 <= len(text) <= 320 and text.endswith(".")]
    if not sentences:
        return None
    target, *others = rng.sample(sentences, len(sentences))
    alternatives = Alternatives()
    if len(others) >= 3 and rng.random() < 0.07:
        # Each source omits one of two sentences, and the answer states one of them.
        spare = others.pop()
        if any(
            len(extract_stems(text) - extract_stems(passage.replace(text, ""))) < 4
            for text in (target, spare)
        ):
            return None
        contexts = [re.sub(re.escape(text) + " ?", "", passage).strip() for text in (spare, target)]
        template = (
            alternatives.add_texts(*(rewrite_sentence(text, rng)[:-1] for text in (target, spare))) + "."
        )
        kind, extra_count = "invented_sentence", rng.randint(1, 4)
    elif edit := sample_edit(target, passage, alternatives, rng):
        template, edited, substitution = edit
        contexts, kind, extra_count = [passage, edited], substitution.kind, rng.choice([0, 0, 0, 1, 1, 2, 3])
        template = rewrite_sentence(template, rng)
    else:
        return None
    extras = [text for text in others if all(text in context for context in contexts)][:extra_count]
    texts = {target: template} | {text: rewrite_sentence(text, rng) for text in extras}
    answer = " ".join(texts[text] for text in sorted(texts, key=passage.index))
    topics = NAME.findall(template)
    is_question = topics and len(extras) < 2
    question = rng.choice(TOPIC_QUESTIONS).format(topics[0]) if is_question else rng.choice(SUMMARY_REQUESTS)
    return Contrast(
        [question] * 2,
        contexts,
        restyle_template(answer, rng),
        alternatives,
        [kind] * 2,
        "qa" if is_question else "summary",
        compute_group(passage),
    )


def sample_answer_contrast(row: dict, rng: random.Random) -> Contrast | None:
    answer, context, question = row["answer"], row["context"], row.get("question") or ""
    if not (bounds := find_sentences(answer)):
        return None
    start, end = rng.choice(bounds)
    alternatives = Alternatives()
    if (edit := sample_edit(answer[start:end], context, alternatives, rng)) is None:
        return None
    template, edited, substitution = edit
    remainder = f"{question}\n{answer[:start]}\n{answer[end:]}"
    if substitution.kind == "negation":
        # The edited source sentence must not support another sentence of the answer.
        changed = extract_stems(" ".join(text for text in split_sentences(edited) if text not in context))
        stems = map(extract_stems, split_sentences(remainder))
        if any(len(other & changed) > max(2, MIN_SENTENCE_OVERLAP * len(other)) for other in stems):
            return None
    elif compile_terms(substitution.mapping).search(remainder):
        return None
    template = answer[:start] + template + answer[end:]
    return Contrast(
        [question] * 2,
        [context, edited],
        restyle_template(template, rng) if rng.random() < 0.5 else template,
        alternatives,
        [substitution.kind] * 2,
        row.get("task") or "qa",
        row.get("group") or compute_group(context),
        list(row.get("history") or []),
    )


def edit_passages(passages: Iterable[str], count: int, seed: int = 0) -> list[dict]:
    """Return up to `count` rows whose answers are rewritten sentences of `passages`."""
    usable = [text for text in passages if not re.search(f"[{PLACEHOLDERS}]", text)]
    if not usable:
        return []
    return collect_rows(lambda rng: sample_passage_contrast(rng.choice(usable), rng), count, seed, "passage")


def edit_answers(rows: Iterable[dict], count: int, seed: int = 0) -> list[dict]:
    """Return up to `count` rows from faithful `rows`, with `question`, `context`, `answer` and `group`."""
    usable = [row for row in rows if row["context"] and not re.search(f"[{PLACEHOLDERS}]", row["answer"])]
    if not usable:
        return []
    return collect_rows(lambda rng: sample_answer_contrast(rng.choice(usable), rng), count, seed, "answer")
