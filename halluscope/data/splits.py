"""The graph of linked rows, and the assignment of its components to splits and folds."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from halluscope.data.example import LinkKeys
from halluscope.errors import InputError

type Ids = NDArray[np.int64]
type Labels = NDArray[np.float64]


class GroupRequirement(NamedTuple):
    """The groups that a partition needs. `max_share` is the largest group's fraction of the rows."""

    min_count: int
    min_count_per_class: int
    max_share: float


HOLDOUT = GroupRequirement(min_count=3, min_count_per_class=0, max_share=0.8)
CROSS_VALIDATION = GroupRequirement(min_count=5, min_count_per_class=3, max_share=0.5)


class SplitRule(NamedTuple):
    """The keys of the question texts and passages that are too frequent to link rows."""

    shared_questions: frozenset[str] = frozenset()
    shared_passages: frozenset[str] = frozenset()

    def select_links(self, keys: LinkKeys) -> list[str]:
        """Return those of a row's `keys` that link it to other rows."""
        questions, passages = self
        return [key for key in keys if key and key not in questions and key not in passages]

    def describe(self) -> str:
        """Return the rule as one sentence."""
        counts = {"question text": len(self.shared_questions), "passage": len(self.shared_passages)}
        shared = [f"{count:,} frequent {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
        if not shared:
            return "Split by question, passage and group."
        return f"Split by question and group; {' and '.join(shared)} may occur on both sides."


def factorize(keys: Iterable[Hashable]) -> Ids:
    """Return an id for each key, counted from 0 in order of first appearance."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], dtype=np.int64)


def find_groups(rows: Sequence[LinkKeys], rule: SplitRule) -> Ids:
    """Return each row's connected component in the bipartite graph of rows and linking keys."""
    links = list(map(rule.select_links, rows))
    row_nodes = np.repeat(np.arange(len(rows)), list(map(len, links)))
    key_nodes = len(rows) + factorize([*keys for keys in links])
    node_count = key_nodes.max(initial=0) + 1
    graph = sparse.coo_array((np.ones(len(key_nodes)), (row_nodes, key_nodes)), (node_count, node_count))
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    return factorize(components[: len(rows)].tolist())


def select_rule(
    rows: Sequence[LinkKeys], labels: Labels, requirement: GroupRequirement, base: SplitRule | None = None
) -> tuple[SplitRule, Ids]:
    """Return the strictest relaxation of `base` whose groups meet `requirement`, and those groups.

    Rows with the same prompt or `group` are always linked. If no rule gives enough groups, the
    strictest one is returned.
    """
    candidates = []
    for rule in _generate_rules(rows, base):
        group_ids = find_groups(rows, rule)
        sizes = np.bincount(group_ids)
        class_counts = [len(set(group_ids[labels == label])) for label in (0, 1) if label in labels]
        classes_suffice = all(count >= requirement.min_count_per_class for count in class_counts)
        is_sufficient = len(sizes) >= requirement.min_count and classes_suffice
        if is_sufficient and sizes.max() <= requirement.max_share * len(rows):
            return rule, group_ids
        candidates.append((is_sufficient, rule, group_ids))
    _, rule, group_ids = max(candidates, key=lambda candidate: candidate[0])
    return rule, group_ids


def _generate_rules(rows: Sequence[LinkKeys], base: SplitRule | None) -> Iterator[SplitRule]:
    """Yield rules from the strictest, each time halving the number of prompts that a text may link."""
    prompts = {row.prompt: row for row in rows}.values()
    question_counts = Counter(row.question for row in prompts)
    passage_counts = Counter(row.passage for row in prompts if row.passage)

    def select_frequent(counts: Counter[str], limit: float) -> frozenset[str]:
        return frozenset(key for key, count in counts.items() if count > max(limit, 1))

    limit = len(prompts) / 5
    # A question text on this many different passages is an instruction, such as "Summarize this."
    rule = SplitRule(select_frequent(question_counts, max(limit, 20))) if base is None else base
    yield rule
    while limit >= 0.5:
        questions = rule.shared_questions | select_frequent(question_counts, limit)
        passages = rule.shared_passages | select_frequent(passage_counts, limit)
        if (questions, passages) != rule:
            yield (rule := SplitRule(questions, passages))
        limit /= 2


def assign_stratified_groups(group_ids: Ids, labels: Labels, shares: Sequence[float], seed: int) -> Ids:
    """Assign each row to a part, so that groups stay whole and each part gets its share of each class."""
    sizes = np.bincount(group_ids)
    if len(sizes) < len(shares):
        raise InputError(
            f"Too few questions: {len(shares)} parts need at least {len(shares)} independent questions, "
            f"and these {len(group_ids)} examples have {len(sizes)}. Rows that share a question, a "
            "passage or a group count as one."
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a non-negative integer, got {seed!r}.")
    class_shares = np.zeros((len(sizes), 3))  # Columns: truthful, hallucinated, unlabelled.
    np.add.at(class_shares, (group_ids, np.nan_to_num(labels, nan=2).astype(int)), 1)
    class_shares /= np.maximum(class_shares.sum(axis=0), 1)

    # Large groups are assigned first, so that small ones can correct the imbalance. Only a large group's
    # own size counts toward the load: otherwise a small part would be biased toward small groups.
    is_large = sizes >= len(group_ids) / 10
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.argsort(~is_large[order], kind="stable")]
    assigned_shares, target_shares = np.zeros((len(shares), 3)), np.array(shares)
    empty_parts = set(range(len(shares)))
    parts = np.zeros(len(sizes), dtype=np.int64)
    for assigned_count, group in enumerate(order):
        projected_shares = assigned_shares + is_large[group] * class_shares[group] / 2
        loads = projected_shares @ class_shares[group] / target_shares
        must_fill = len(empty_parts) == len(order) - assigned_count
        parts[group] = part = min(empty_parts) if must_fill else int(loads.argmin())
        assigned_shares[part] += class_shares[group]
        empty_parts.discard(part)
    return parts[group_ids]
