"""Converts an answer template with two versions into labelled rows."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field

# Each alternative is one private-use character in the template, so that styling treats both versions alike.
PLACEHOLDER_BASE = 0xE000
PLACEHOLDERS = "\ue000-\ue0ff"
MIRROR_PROBABILITY = 0.35
MAX_CONSECUTIVE_FAILURES = 2000


@dataclass
class Alternatives:
    """The parts of an answer that differ between version 0 and version 1."""

    texts: list[tuple[str, str]] = field(default_factory=list)

    def add_texts(self, first: str, second: str) -> str:
        """Return a placeholder for the two texts, or the text itself if they are equal."""
        if first == second:
            return first
        self.texts.append((first, second))
        return chr(PLACEHOLDER_BASE + len(self.texts) - 1)

    def fill_template(self, template: str, version: int) -> tuple[str, list[list[int]]]:
        """Return the text of `version` and the spans of its alternatives."""
        text, spans = "", []
        for part in re.split(f"([{PLACEHOLDERS}])", template):
            if re.fullmatch(f"[{PLACEHOLDERS}]", part):
                part = self.texts[ord(part) - PLACEHOLDER_BASE][version]
                if content := part.strip(" ,"):
                    start = len(text) + part.index(content)
                    spans.append([start, start + len(content)])
            text += part
        return text, spans


@dataclass
class Contrast:
    """Two versions of a prompt and of its answer. Answer i is right for prompt i and wrong for the other."""

    questions: list[str]
    contexts: list[str]
    template: str
    alternatives: Alternatives
    error_kinds: list[str]  # indexed by the prompt's version
    task: str
    group: str
    history: list[dict] = field(default_factory=list)
    versions: tuple[int, ...] = (0, 1)  # the prompts for which the other answer is wrong

    def build_pair(self, version: int, pair_id: str) -> list[dict]:
        error_kind = self.error_kinds[version]
        span_kind = "unsupported" if error_kind.startswith("invented") else "contradiction"
        rows = []
        for hallucinated in (False, True):
            answer, spans = self.alternatives.fill_template(self.template, version ^ hallucinated)
            spans = spans if hallucinated else []
            rows.append(
                {
                    "question": self.questions[version],
                    "context": self.contexts[version],
                    "history": [dict(message) for message in self.history],
                    "answer": answer,
                    "hallucinated": hallucinated,
                    "spans": spans,
                    "span_kinds": [span_kind] * len(spans),
                    "error_kind": error_kind,
                    "task": self.task,
                    "group": self.group,
                    "pair": pair_id,
                }
            )
        return rows


def collect_rows(
    sample_contrast: Callable[[random.Random], Contrast | None], count: int, seed: int, prefix: str
) -> list[dict]:
    """Return `count` rows without duplicate pairs, or fewer if `sample_contrast` is exhausted."""
    if count < 0 or count % 2:
        raise ValueError(f"count must be a non-negative even number of rows, got {count}")
    rng = random.Random(seed)
    rows, seen, failure_count = [], set(), 0
    while len(rows) < count and failure_count < MAX_CONSECUTIVE_FAILURES:
        failure_count += 1
        if (contrast := sample_contrast(rng)) is None:
            continue
        versions = rng.sample(contrast.versions, len(contrast.versions))
        for version in versions if rng.random() < MIRROR_PROBABILITY else versions[:1]:
            right, wrong = contrast.build_pair(version, f"{prefix}-{seed}-{len(rows) // 2}")
            key = (wrong["question"], wrong["context"], wrong["answer"])
            if wrong["spans"] and key not in seen:
                seen.add(key)
                rows += [right, wrong]
                failure_count = 0
    return rows[:count]
