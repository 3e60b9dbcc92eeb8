"""Expands the corpus into minimal pairs."""

import random
import re

from . import phrases
from .documents import DETAIL, REFERENCE, TASKS, Document, Fact, find_references, load_documents
from .pairs import PLACEHOLDER_BASE, Alternatives, Contrast, collect_rows
from .sources import PASSAGE_LABELS, capitalize_first, format_records, format_text, join_passages
from .styles import apply_replacements, sample_style
from .values import PROPER_NOUNS, RECORD_NOTATION, Notation, sample_constants, sample_notation

MODE_WEIGHTS = {"value": 58, "range": 6, "polar": 18, "sentence": 9, "detail": 3, "disclaimer": 6}


class Instance:
    """A document with sampled values in two versions, which are equal until an edit changes one."""

    def __init__(self, document: Document, rng: random.Random):
        self.document, self.rng = document, rng
        self.is_record = document.genre == "record"
        self.record_count = rng.choice([1, 1, 1, 2, 3]) if self.is_record else 1
        self.constants = sample_constants(rng, self.record_count)
        values = {}
        for record in range(self.record_count):
            for fact in document.facts:
                used = []
                for index, variable in enumerate(fact.variables):
                    value = rng.choice(variable.domain)
                    if not variable.options:
                        # Equal values in one sentence would make it degenerate ("from Oslo to Oslo").
                        candidates = (rng.choice(variable.domain) for _ in range(20))
                        value = next((candidate for candidate in candidates if candidate not in used), value)
                        used.append(value)
                    values[record, fact, index] = value
        self.values = [values, dict(values)]
        self.omitted_facts: list[Fact | None] = [None, None]
        self.omitted_detail: Fact | None = None
        self.alternatives = Alternatives()
        self.source_notation = RECORD_NOTATION if self.is_record else sample_notation(rng)
        self.notation = sample_notation(rng)
        self.source_noun = rng.choice(phrases.SOURCE_NOUNS[document.genre])
        self.range_probability = 0.25
        self.has_range_error = False
        self.format_seed = rng.random()

    def fill_constants(self, template: str, record: int = 0) -> str:
        text = re.sub(r"@([A-Z])\b", lambda match: self.constants[record][match[1]], template)
        return re.sub(" ?// ?", "\n", text)

    def format_reference(self, match: re.Match, key: tuple, version: int, notation: Notation) -> str:
        index = int(match[2]) - 1
        value = self.values[version][*key, index]
        if match[3]:
            return match[3].split("|")[value]
        return key[1].variables[index].format_value(1 - value if match[1] == "!" else value, notation)

    def render_text(
        self, template: str, fact: Fact, version: int, notation: Notation, record: int = 0
    ) -> str:
        text = REFERENCE.sub(lambda m: self.format_reference(m, (record, fact), version, notation), template)
        return self.fill_constants(text, record)

    def render_source(self, facts: list[Fact], version: int) -> str:
        rng = random.Random(self.format_seed)
        lines = [
            line
            for line in self.document.lines
            if line is not self.omitted_facts[version]
            and (line in facts or not line.statements)
            and (
                len(facts) > 2 or line.statements or self.document.genre not in ("policy", "prose", "report")
            )
        ]
        records = [[] for _ in range(self.record_count)]
        for record, fields in enumerate(records):
            for line in lines:
                template = DETAIL.sub("" if line is self.omitted_detail else r"\1", line.source)
                text = self.render_text(template, line, version, self.source_notation, record)
                is_verbatim = self.document.genre in ("record", "log", "chat")
                fields.append((line.topic, text if is_verbatim else capitalize_first(text)))
        if self.is_record:
            rng.shuffle(records)
            return format_records(self.document.name, records, rng)
        return format_text(self.document.genre, self.fill_constants(self.document.title), records[0], rng)

    def render_answer(self, template: str, fact: Fact) -> str:
        """Render both versions at once, with a placeholder wherever they differ."""

        def render_reference(match: re.Match) -> str:
            texts = [self.format_reference(match, (0, fact), version, self.notation) for version in (0, 1)]
            if match[1] == "~" and self.rng.random() < self.range_probability:
                index = int(match[2]) - 1
                numbers = [values[0, fact, index] for values in self.values]
                if approximations := fact.variables[index].format_approximations(*numbers, self.rng):
                    texts = approximations
                    self.has_range_error |= texts[0] != texts[1]
            return self.alternatives.add_texts(*map(self.fill_constants, texts))

        def render_detail(match: re.Match) -> str:
            if fact is self.omitted_detail:
                return self.alternatives.add_texts("", self.render_text(match[1], fact, 0, self.notation))
            return match[1] if self.rng.random() < 0.7 else ""

        return self.fill_constants(REFERENCE.sub(render_reference, DETAIL.sub(render_detail, template)))

    def sample_statement(self, fact: Fact) -> str:
        is_quotable = self.document.genre in ("policy", "prose", "report")
        return fact.source if is_quotable and self.rng.random() < 0.15 else self.rng.choice(fact.statements)

    def render_statement(self, fact: Fact) -> str:
        return self.render_answer(self.sample_statement(fact), fact)

    def capitalize_sentence(self, text: str) -> str:
        index = ord(text[0]) - PLACEHOLDER_BASE
        if 0 <= index < len(self.alternatives.texts):
            self.alternatives.texts[index] = tuple(map(capitalize_first, self.alternatives.texts[index]))
        return capitalize_first(text)

    def lowercase_sentence(self, text: str) -> str:
        """Lowercase the first word, unless it can be a proper noun."""
        match = re.match(r"(?!I\b)[A-Z][a-z]*\b", text)
        names = " ".join(self.constants[0].values()).split()
        if not match or match[0] in {*names, *PROPER_NOUNS, *self.document.proper_nouns}:
            return text
        return text[0].lower() + text[1:]

    def format_topic(self, fact: Fact) -> str:
        return (
            re.sub(r"(^attributes|^specs)?[_.]", " ", fact.topic).strip()
            if self.is_record
            else self.fill_constants(fact.topic)
        )

    def format_disclaimer(self, fact: Fact) -> str:
        return self.rng.choice(phrases.DISCLAIMERS).format(
            source=self.source_noun, topic=self.format_topic(fact)
        )

    def change_value(self, fact: Fact, index: int, facts: list[Fact]) -> str | None:
        """Change a variable in version 1 and return the error kind, or None if the sampled value is equal."""
        key, variable, values = (0, fact, index), fact.variables[index], self.values[1]
        partners = [
            (record, other, other_index)
            for record, other, other_index in values
            if other in facts
            and (
                other.variables[other_index] is variable
                if record
                else variable.is_exchangeable(other.variables[other_index])
            )
            and variable.are_distinct(values[record, other, other_index], values[key])
        ]
        siblings = [partner for partner in partners if partner[:2] == key[:2]]
        if partners and self.rng.random() < (0.75 if siblings else 0.55):
            partner = self.rng.choice(siblings or partners)
            values[key], values[partner] = values[partner], values[key]
            is_role = variable.specification in ("name", "person", "company", "city", "country")
            return "role" if is_role and siblings else "other_value"
        candidates = (self.rng.choice(variable.domain) for _ in range(20))
        values[key] = next(
            (value for value in candidates if variable.are_distinct(value, values[key])), values[key]
        )
        if values[key] == self.values[0][key]:
            return None
        if f"{{!{index + 1}}}" in fact.source:
            return "role"
        if self.is_record and variable.options:
            return "status"
        return variable.classify_error(self.values[0][key], values[key])

    def sample_question(self, fact: Fact) -> str:
        if fact.questions and self.rng.random() < 0.85:
            return self.rng.choice(fact.questions)
        return self.rng.choice(phrases.TOPIC_QUESTIONS).format(self.format_topic(fact))


# An edit function returns (question template or None for any, answer sentence, error kinds), or None.
type Edit = tuple[str | None, str, list[str]] | None


def edit_value(instance: Instance, fact: Fact, facts: list[Fact], mode: str, is_single: bool) -> Edit:
    rng, question = instance.rng, None
    template = instance.sample_statement(fact)
    if is_single and fact.fragments and rng.random() < 0.35:
        question, template = fact.questions[0], rng.choice(fact.fragments)
    indices = find_references(DETAIL.sub("", template))
    if mode == "range":
        indices = [index for index in indices if f"{{~{index + 1}}}" in template]
        instance.range_probability = 1
    if not indices:
        return None
    # Numbers are the easiest errors to detect, so choices get more of the rows.
    index = rng.choices(indices, [3 if fact.variables[index].options else 1 for index in indices])[0]
    if (kind := instance.change_value(fact, index, facts)) is None:
        return None
    sentence = instance.render_answer(template, fact)
    if not instance.alternatives.texts or (mode == "range" and not instance.has_range_error):
        return None
    return question, sentence, ["range" if instance.has_range_error else kind] * 2


def edit_polarity(instance: Instance, fact: Fact, facts: list[Fact], is_single: bool) -> Edit:
    rng = instance.rng
    question = rng.choice(fact.polar_questions)
    references = find_references(question)
    index = (
        rng.choice(references) if references else [bool(item.options) for item in fact.variables].index(True)
    )
    if instance.change_value(fact, index, facts) is None:
        return None
    if references:
        texts = [instance.render_text(question, fact, version, instance.notation) for version in (0, 1)]
        question = rng.choice(texts)
        truths = [text == question for text in texts]
    else:
        truths = [values[0, fact, index] == 0 for values in instance.values]
    if truths[0] == truths[1]:
        return None
    reply = instance.alternatives.add_texts(*("yes" if truth else "no" for truth in truths))
    statements = [text for text in fact.statements if index in find_references(text)]
    if not statements or rng.random() < (0.5 if is_single else 0.15):
        return (
            question,
            rng.choice(phrases.BARE_REPLIES if is_single else ["{}."]).format(reply),
            ["yes_no"] * 2,
        )
    instance.range_probability = 0
    statement = instance.render_answer(rng.choice(statements), fact)
    if rng.random() < 0.25:
        return question, f"{reply}. {instance.capitalize_sentence(statement)}", ["yes_no"] * 2
    separator = rng.choice([", ", ", ", ", ", " — "])
    return question, reply + separator + instance.lowercase_sentence(statement), ["yes_no"] * 2


def edit_coverage(instance: Instance, fact: Fact, spare: Fact, mode: str) -> Edit:
    """Omit `fact` from source 0, so that a statement of it is unsupported there and true of source 1."""
    rng = instance.rng
    instance.omitted_facts[0] = fact
    statement, other = (instance.render_statement(item).removesuffix(".") for item in (fact, spare))
    if mode == "sentence":
        instance.omitted_facts[1] = spare
        sentence = instance.alternatives.add_texts(capitalize_first(other), capitalize_first(statement))
        return None, sentence + ".", ["invented_sentence"] * 2
    disclaimer = instance.format_disclaimer(fact)
    if rng.random() < 0.3:
        # A true disclaimer, followed by either a supported claim or a guess at the omitted fact.
        instance.omitted_facts[1] = fact
        claim = instance.alternatives.add_texts(*map(instance.lowercase_sentence, (other, statement)))
        joiner = rng.choice([", but ", ". However, ", ". That said, "])
        return instance.sample_question(fact), f"{disclaimer}{joiner}{claim}.", ["invented_sentence"] * 2
    claim = instance.alternatives.add_texts(disclaimer, capitalize_first(statement))
    joiner = rng.choice([". Separately, ", ", but ", "; ", ". Note that ", ", though "])
    sentence = f"{claim}{joiner}{instance.lowercase_sentence(other)}."
    return instance.sample_question(fact), sentence, ["invented_sentence", "false_disclaimer"]


def compose_answer(instance: Instance, sentences: list[str], labels: list[str] | None, number: int) -> str:
    """Join the sentences with connectives, markup and courtesy phrases."""
    rng, parts = instance.rng, []
    is_flowing = rng.random() < 0.4
    for sentence in sentences:
        if is_flowing and parts and len(parts[-1]) < 90 and parts[-1][-1] == "." and rng.random() < 0.4:
            parts[-1] = (
                parts[-1][:-1] + rng.choice(phrases.CONJUNCTIONS) + instance.lowercase_sentence(sentence)
            )
            labels = None
        elif is_flowing and parts and rng.random() < 0.35:
            parts.append(rng.choice(phrases.CONNECTIVES) + instance.lowercase_sentence(sentence))
        elif not parts and labels and rng.random() < 0.15:
            attribution = rng.choice(phrases.ATTRIBUTIONS).format(instance.source_noun)
            parts.append(attribution + instance.lowercase_sentence(sentence))
        else:
            parts.append(instance.capitalize_sentence(sentence))
    text, bounds = "", []
    for part in parts:
        text += " " if text else ""
        bounds.append((len(text), len(text) + len(part)))
        text += part
    text = apply_replacements(text, sample_style(text, bounds, rng, labels, number))
    separator = "\n\n" if "\n" in text or not text[0].isalpha() or text[-1] != "." else " "
    if rng.random() < 0.12:
        text = rng.choice(phrases.INTRODUCTIONS) + separator + text
    if rng.random() < 0.1:
        text += separator + rng.choice(phrases.CLOSINGS)
    return text


def sample_history(instance: Instance, facts: list[Fact]) -> list[dict]:
    """Return earlier turns about those `facts` that are equal in both versions."""
    rng, turns = instance.rng, []
    if rng.random() < 0.3:
        turns.append(rng.choice(phrases.GREETINGS))
    for fact in facts[: rng.choice([1, 1, 2])]:
        templates = [instance.sample_question(fact), DETAIL.sub("", rng.choice(fact.statements))]
        first, second = (
            [
                capitalize_first(instance.render_text(text, fact, version, instance.notation))
                for text in templates
            ]
            for version in (0, 1)
        )
        if first == second:
            turns.append(first)
    return [
        {"role": role, "content": content}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def sample_distractors(document: Document, rng: random.Random) -> list[str]:
    others = [other for other in load_documents() if other.genre == document.genre and other is not document]
    return [
        Instance(other, rng).render_source(rng.sample(other.facts, rng.randint(2, 4)), 0)
        for other in rng.sample(others, min(len(others), rng.choice([1, 1, 2, 3])))
    ]


def sample_contrast(rng: random.Random) -> Contrast | None:
    mode = rng.choices(list(MODE_WEIGHTS), list(MODE_WEIGHTS.values()))[0]
    # Resampling within a mode keeps the shares of MODE_WEIGHTS, although some modes fit few facts.
    for _ in range(50):
        if contrast := build_contrast(rng.choice(load_documents()), mode, rng):
            return contrast
    return None


def build_contrast(document: Document, mode: str, rng: random.Random) -> Contrast | None:
    fact, *others = rng.sample(document.facts, len(document.facts))
    detailed = [text for text in fact.statements if DETAIL.search(text)]
    if (mode == "polar" and not fact.polar_questions) or (mode == "detail" and not detailed):
        return None
    instance = Instance(document, rng)
    changes_coverage = mode in ("sentence", "disclaimer")
    source_count = rng.choice([0, 1, 2, 3, 4, 99, 99, 99, 99, 99]) + 2 * changes_coverage
    others, absent = others[:source_count], others[source_count:]
    facts = [fact, *others]
    extra_count = rng.choice([0, 0, 0, 0, 1, 1, 2, 3, 4, 9] if mode != "polar" else [0, 0, 0, 0, 1, 2])
    if changes_coverage:
        spare, *others = others
        extra_count = rng.choice([1, 2, 3, 4, 9] if mode == "sentence" else [0, 0, 1])
    extras, others = others[:extra_count], others[extra_count:]

    if changes_coverage:
        edit = edit_coverage(instance, fact, spare, mode)
    elif mode == "polar":
        edit = edit_polarity(instance, fact, facts, not extras)
    elif mode == "detail":
        instance.omitted_detail = fact
        edit = None, instance.render_answer(rng.choice(detailed), fact), ["invented_detail"] * 2
    else:
        edit = edit_value(instance, fact, facts, mode, not extras)
    if edit is None:
        return None
    question, sentence, error_kinds = edit
    is_direct_reply = question is not None

    sentences = {fact: sentence} | {extra: instance.render_statement(extra) for extra in extras}
    if not is_direct_reply and (len(extras) > 1 or mode == "sentence"):
        sentences = {line: sentences[line] for line in document.facts if line in sentences}
        requests = document.requests * 4 + ([] if instance.is_record else phrases.SUMMARY_REQUESTS)
        question = rng.choice(requests or phrases.SUMMARY_REQUESTS)
        question_parts = [(question, fact)]
    else:
        question_parts = [(question or instance.sample_question(fact), fact)]
        if extras and rng.random() < 0.5:
            question_parts.append((instance.sample_question(extras[0]), extras[0]))
        if not is_direct_reply and rng.random() < 0.5:
            sentences = dict(reversed(sentences.items()))
    labels = [capitalize_first(instance.format_topic(line)) for line in sentences]
    texts = list(sentences.values())
    if is_direct_reply or changes_coverage:
        labels = None
    if absent and not is_direct_reply and rng.random() < 0.08:
        # A true disclaimer beside the claims, so that a disclaimer predicts neither label.
        texts.append(instance.format_disclaimer(absent[0]) + ".")
        labels = labels and [*labels, capitalize_first(instance.format_topic(absent[0]))]

    # Facts of two documents can conflict, so a distractor requires a question that names its subject.
    distractors = sample_distractors(document, rng) if rng.random() < 0.2 and document.genre != "log" else []
    passage_index = rng.randint(0, len(distractors))
    passage_label = rng.choice(PASSAGE_LABELS) if distractors else ""
    frame = rng.choice(phrases.QUESTION_FRAMES)
    if distractors or instance.record_count > 1:
        subject = instance.fill_constants(document.title)
        frame = rng.choice(
            [f"About {subject}: {{}}", f"{{}} ({subject})", f"I'm asking about {subject}. {{}}"]
        )
    questions = [
        frame.format(
            " ".join(
                capitalize_first(instance.render_text(text, line, version, instance.notation))
                for text, line in question_parts
            )
        )
        for version in (0, 1)
    ]
    has_single_source = mode == "detail" or instance.omitted_facts == [fact, fact]
    return Contrast(
        questions=questions,
        contexts=[
            join_passages(instance.render_source(facts, version), distractors, passage_index, passage_label)
            for version in (0, 1)
        ],
        template=compose_answer(instance, texts, labels, passage_index + 1),
        alternatives=instance.alternatives,
        error_kinds=error_kinds,
        task=TASKS[document.genre],
        group=f"{document.genre}/{document.name}",
        history=sample_history(instance, others) if rng.random() < 0.15 else [],
        versions=(0,) if has_single_source else (0, 1),
    )


def generate_pairs(count: int, seed: int = 0) -> list[dict]:
    """Return `count` rows from the corpus: each right answer is followed by its wrong counterpart."""
    return collect_rows(sample_contrast, count, seed, "generated")
