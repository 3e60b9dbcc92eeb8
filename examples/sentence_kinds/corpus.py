"""Labelled sentences for training: model-written templates, public text, and compositions of the two."""

import json
import random
import re
import zlib
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

import pyarrow.parquet as pq

from halluscope.data.sentence_kinds import KINDS
from halluscope.data.sentences import find_sentences

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
CHOICE, SLOT = re.compile(r"\{([^{}]*)\}"), re.compile(r"<([a-z]+)>")
# Public sentences have no kind. One that matches this may be no claim, so it is not used as one.
POSSIBLE_NON_CLAIM = re.compile(
    r"\?|\b(?:unable to (?:answer|provide|determine)|sorry|apolog|let me|hope (?:this|that|you|it)|thank|"
    r"feel free|happy to|glad|you're welcome|good luck|^sure|^enjoy|"
    r"^here(?:'s| is| are)|please (?:provide|let)|"
    r"consult|I (?:do not|don't|cannot|can't|could not|couldn't|am not|am unable)|I'm not)|"
    r"^(?=.*(?:\bnot?\b|n't|cannot|\bnone\b|neither|unclear|insufficient|impossible))"
    r".*\b(?:passages?|context|text|article|information|data|mention\w*|specif\w+|provided|answer)\b",
    re.IGNORECASE,
)
PLAIN_REFUSAL = re.compile(
    r"(?:(?:However|Unfortunately|Therefore|Note|Based on the \w+ passages)[,:] )?(?:I am |I'm )?"
    r"(?:unable to (?:answer|provide|determine)|I cannot (?:answer|provide|determine)|"
    r"(?:the|these) (?:\w+ )?passages (?:provided )?do not (?:\w+ly )?(?:provide|mention|contain|specify)|"
    r"none of the passages (?:provide|mention)|there is no (?:\w+ )?information (?:\w+ )?in the)"
    r"(?!.*\b(?:but|only|as|so|although|that|which|because|since|other|beyond)\b)[^,;:(]*$",
    re.IGNORECASE,
)
# Claims with these words resemble refusals and courtesies, so they are sampled more often.
SHARED_WORDS = re.compile(r"\b(?:I|me|my|we|you|your|please|not|no|cannot|know|help|passages?)\b|n't", re.I)
JOINS = (
    *("{other}, but {claim}.",) * 3,
    *("{other}, {claim}.", "{other}, and {claim}.", "{other} and {claim}.", "{other}; {claim}.") * 2,
    *(f"{{other}}{word} {{claim}}." for word in (" because", " since", ", as", ", so", ":", " —", " -", "")),
    *(f"{{other}}, {word} {{claim}}." for word in ("though", "although", "yet", "however", "given that")),
    *(f"{word} {{other}}, {{claim}}." for word in ("while", "although", "even though", "since")),
    *(f"{{claim}}{word} {{other}}." for word in (", but", ", though", ";", ",", ", so", ", and", " —", ".")),
    *("{other} ({claim}).", "{claim} ({other})."),
)


def read_lines(path):
    return [line for line in path.read_text().splitlines() if line and not line.startswith("# ")]


def is_held_out(row):
    """Return whether a RAGTruth training row is reserved for `evaluate.py`: a fifth of the sources."""
    return zlib.crc32(row["group"].encode()) % 5 == 0


def split_sentences(text):
    return [text[start:end] for start, end in find_sentences(text)]


def convert_to_embedded_question(question):
    """Turn "When was it built?" into roughly "when it was built". Return None without a question word."""
    match = re.fullmatch(
        r"(Who|What|When|Where|Why|Which|How(?: many \w+| much| long)?) (\w+) ([^,.?:;]{3,60})\??", question
    )
    if match is None:
        return None
    word, verb, rest = match.groups()
    if verb in ("do", "does", "did"):
        return f"{word.lower()} {rest}"
    return (
        f"{word.lower()} {rest} {verb}" if verb in ("is", "was", "are") else f"{word.lower()} {verb} {rest}"
    )


def lower_first_letter(text):
    return text if re.match(r"I\b", text) else text[:1].lower() + text[1:]


class Corpus:
    """Samples sentences of each kind. `data_directory` has the files that docs/claims.md lists."""

    def __init__(self, data_directory, seed):
        self.random = random.Random(seed)
        self.templates = {kind: read_lines(TEMPLATE_DIRECTORY / f"{kind}.txt") for kind in KINDS}
        # A longer template has more expansions, so it is sampled more often.
        self.cumulative_weights = {
            kind: list(accumulate(len(line) ** 0.5 for line in lines))
            for kind, lines in self.templates.items()
        }
        self.slots = defaultdict(list)
        for line in read_lines(TEMPLATE_DIRECTORY / "slots.txt"):
            if line.startswith("["):
                name = line.strip("[]")
            else:
                self.slots[name].append(line)
        self.slots |= {kind: self.templates[kind] for kind in ("refusal", "courtesy")}
        self.public = self._load_public_text(data_directory)

    def _load_public_text(self, directory):
        ragtruth, dolly, statements = (
            pq.read_table(directory / f"{name}.parquet").to_pylist()
            for name in ("ragtruth_train", "dolly_chats", "statements")
        )
        questions = [
            json.loads(line)
            for name in ("trivia", "nq_open")
            for line in read_lines(directory / f"{name}.jsonl")
        ]
        rows = [row for row in ragtruth if not is_held_out(row)] + dolly + statements[::3]
        sentences = list(dict.fromkeys(text for row in rows for text in split_sentences(row["answer"])))
        claims = [text for text in sentences if len(text) < 220 and not POSSIBLE_NON_CLAIM.search(text)]
        prompts = list(dict.fromkeys(row["question"] for row in questions + dolly + ragtruth))
        phrase = re.compile(
            r"\b(?:the|an?) (?:[\w-]+ ){0,2}[\w-]+(?: (?:of|for|in) (?:[\w-]+ ){0,2}[\w-]+)?(?=[?.,])"
        )
        return {
            "sentence": claims,
            "similar": list(filter(SHARED_WORDS.search, claims)),
            "claim": [
                lower_first_letter(text[:-1]) if self.random.random() < 0.7 else text[:-1]
                for text in claims
                if 15 < len(text) < 70 and text.endswith(".") and text[0].isalpha()
            ],
            "answer": [row["references"][0] for row in questions if len(row["references"][0]) < 30],
            "phrase": [match for text in prompts + claims[::10] for match in phrase.findall(text)],
            "embedded": list(filter(None, map(convert_to_embedded_question, prompts))),
            "declined": list(filter(PLAIN_REFUSAL.match, sentences)),
        }

    def expand_template(self, template):
        """Replace each `{a|b}` with one alternative, and each `<slot>` with one expanded value."""
        text, count = template.replace("\\|", "\0"), 1
        while count:
            text, count = CHOICE.subn(lambda match: self.random.choice(match[1].split("|")), text)
        text = SLOT.sub(lambda match: self.sample_slot(match[1]), text).replace("\0", "|")
        return re.sub(r" (?=[.,?]|'(?:m|s|d|ll|ve)\b)", "", " ".join(text.split()))

    def sample_slot(self, name):
        if name in self.public:
            return self.random.choice(self.public[name])
        return self.expand_template(self.random.choice(self.slots[name]))

    def sample_template(self, kind):
        (template,) = self.random.choices(self.templates[kind], cum_weights=self.cumulative_weights[kind])
        text = self.expand_template(template)
        if kind == "courtesy" and not text.endswith("?") and re.search(r"\d", text):
            return self.sample_template(kind)  # A number outside a question can be checked.
        return text

    def sample_clause(self, kind):
        return lower_first_letter(self.sample_template(kind)).rstrip(".!,:")

    def sample_non_claim(self, kind):
        draw = self.random.random()
        if kind == "refusal" and draw < 0.05:
            return self.sample_slot("declined")
        text = self.sample_template(kind)
        if draw > 0.78:
            first = self.sample_clause(self.random.choice([kind, "courtesy"]))
            first, second = self.random.sample([first, lower_first_letter(text).rstrip(".")], 2)
            join = self.random.choice([", ", ", but ", ", and ", " and ", ", so ", "; ", " — ", " - "])
            text = first.rstrip("?!.,") + join + second + "." * second[-1].isalnum()
        elif draw > 0.55:
            opener = self.sample_slot("opener" if kind == "refusal" else "softener")
            text = f"{opener} {lower_first_letter(text)}"
        if kind == "refusal" and self.random.random() < 0.1:
            text = text.rstrip(".") + self.sample_slot("closer") + "."
        words = text.split()
        if len(words) > 2 and self.random.random() < 0.05 and re.match(r"I\b|Let|Please|Sorry|Thank", text):
            return " ".join(words[: self.random.randrange(2, len(words))])  # A streamed or truncated answer.
        return text

    def sample_claim(self):
        draw = self.random.random()
        if draw < 0.33:
            names = ["sentence", "similar", "claim", "answer"]
            return self.sample_slot(self.random.choices(names, [3, 4, 1, 1])[0])
        if draw < 0.70:
            text = self.sample_template("claim")
            opener = self.sample_slot(self.random.choice(["opener", "softener"]))
            return f"{opener} {lower_first_letter(text)}" if self.random.random() < 0.12 else text
        other = lower_first_letter(self.sample_non_claim(self.random.choice(KINDS[1:]))).rstrip(".!?,:")
        if draw < 0.73:
            return (
                f"{other}{self.random.choice([', ', ': ', ' - ', ', maybe '])}{self.sample_slot('answer')}."
            )
        claim = self.sample_slot("claim") if draw < 0.86 else self.sample_clause("claim")
        return self.random.choice(JOINS).format(other=other, claim=claim)

    def sample_sentence(self, kind):
        """Return a sentence of `kind`. Case and final punctuation vary, so that they do not reveal it."""
        text = self.sample_claim() if kind == "claim" else self.sample_non_claim(kind)
        draw = self.random.random()
        text = text.lower() if draw < 0.08 else text if draw < 0.15 else text[:1].upper() + text[1:]
        draw = self.random.random()
        if draw < 0.22 and text.endswith((".", "!")):
            text = text[:-1] + self.random.choice(["", "", ".", "!"])
        return self.random.choice(["- {}", '"{}"', "({})", "1. {}"]).format(text) if draw > 0.97 else text
